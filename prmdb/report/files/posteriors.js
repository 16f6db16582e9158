const ROWS_A_PAGE = 20;
const CELLS_A_PAGE = 400;

function buildRowHeading({ keys, labels, references }, row) {
  const key = unquoteKey(keys[row]);
  const label = labels?.[row] || key;
  const targets = references
    .filter(({ codes }) => codes[row] >= 0)
    .map((reference) => element("p", "target", element("span", "name", reference.name), ` ${reference.labels[reference.codes[row]]}`));
  return element("div", "", element("h4", "", label, label === key ? null : element("small", "", key)), ...targets);
}

/** Returns the [state, probability, error] of each exported line of a discrete `attribute`. A boolean has only `true`. */
function listExportedStates(attribute, row) {
  const entries = entriesOf(attribute, row);
  const lines = entries.map(({ state, share, error }) => [state, share, error]);
  if (!attribute.isBoolean || entries.some(({ state }) => state === "NULL")) return lines;
  return [lines.find(([state]) => state === "true") ?? ["true", 0, entries[0].error]];
}

/** Returns a header, and a line for each state of each of `rows` and the attributes that `getAttributes` gives it. */
function buildPosteriorExport(table, rows, getAttributes) {
  const hasReals = table.attributes.some(({ interval }) => interval);
  const rowHeader = table.name ? [table.name, ...(table.labels ? ["name"] : []), ...table.references.map(({ name }) => name)] : [];
  const lines = [[...rowHeader, "attribute", "state", "probability", ...(hasReals ? ["mean", "sd", "lower", "upper"] : []), "error"]];
  const emptySummary = hasReals ? [null, null, null, null] : [];
  for (const row of rows) {
    const targets = table.references.map(({ labels, codes }) => labels[codes[row]]);
    const rowFields = table.name ? [unquoteKey(table.keys[row]), ...(table.labels ? [table.labels[row]] : []), ...targets] : [];
    for (const attribute of getAttributes(row)) {
      const { name, interval, means, sds, lowers, uppers, errors } = attribute;
      if (interval) lines.push([...rowFields, name, null, null, means[row], sds[row], lowers[row], uppers[row], errors ? errors[row] : 0]);
      for (const [state, probability, error] of interval ? [] : listExportedStates(attribute, row)) {
        lines.push([...rowFields, name, state, probability, ...emptySummary, attribute.isApproximate ? null : error]);
      }
    }
  }
  return lines;
}

function showPosteriors(section, packed) {
  const tables = packed.map((table) => indexTable({ ...table, attributes: table.attributes.map(indexed) }));
  const [tabs, search, order, onlyUncertain, list] = [".tabs", "[type=search]", "select", "[type=checkbox]", ".rows"].map(
    (selector) => section.querySelector(selector),
  );
  const maxAttributeCount = Math.max(1, ...tables.map(({ attributes }) => attributes.length));
  const allClassNames = tables.flatMap(({ classNames }) => classNames);
  const tabNames = tables.map(({ name }) => name || "Questions");
  // With `--top`, a class has a tab for each ranking.
  const tabIds = tabNames.map((name, index) => (tabNames.indexOf(name) === index ? name : `${name}.${index + 1}`));
  let matches = [];
  let sortedRows = [];
  let tabIndex = 0;
  // The order of each tab: an attribute's name after "desc." or "asc.", or "" for the order of the rows.
  let sortKeys = tables.map(() => "");

  const getAttributes = (row) => matches[tabIndex].attributes.filter(({ isUncertain }) => !onlyUncertain.checked || isUncertain[row]);

  function buildRow(row) {
    const cells = element("div", "cells", ...getAttributes(row).map((attribute) => cell(attribute, row)));
    return element("div", "row", tables[tabIndex].name ? buildRowHeading(tables[tabIndex], row) : null, cells);
  }
  const pageSize = Math.min(ROWS_A_PAGE, Math.ceil(CELLS_A_PAGE / maxAttributeCount));
  const setRows = pager(section.querySelector(".pager"), pageSize, (rows) => list.replaceChildren(...rows.map(buildRow)));

  function filterTables() {
    matches = tables.map((table) => searchTable(table, search.value, allClassNames));
    matches.forEach((match, index) => {
      if (onlyUncertain.checked) match.rows = match.rows.filter((row) => match.attributes.some(({ isUncertain }) => isUncertain[row]));
      tabs.children[index].lastChild.textContent = tables[index].name && counted(match.rows.length);
    });
  }

  /** Returns the index of the tab with the best match. The current tab wins a tie. */
  function findBestTab() {
    const compareMatches = (left, right) => Boolean(left.rows.length) - Boolean(right.rows.length) || left.score - right.score;
    return matches.reduce((best, match, index) => (compareMatches(match, matches[best]) > 0 ? index : best), tabIndex);
  }

  function showTab(index) {
    tabIndex = index;
    const { attributes, keys } = tables[index];
    [...tabs.children].forEach((tab, otherIndex) => (tab.ariaPressed = otherIndex === index));
    order.replaceChildren(new Option("In order of rows", ""));
    for (const { name } of attributes) order.append(new Option(`Highest ${name}`, `desc.${name}`), new Option(`Lowest ${name}`, `asc.${name}`));
    order.selectedIndex = Math.max(0, [...order.options].findIndex(({ value }) => value === sortKeys[index]));
    order.hidden = keys.length < 2;
    sortedRows = [...matches[index].rows];
    if (order.selectedIndex) {
      const sign = order.value.startsWith("desc") ? -1 : 1;
      const scores = attributes[(order.selectedIndex - 1) >> 1].means.map((mean) => (Number.isNaN(mean) ? Infinity : sign * mean));
      sortedRows.sort((left, right) => scores[left] - scores[right] || left - right);
    }
    const subject = onlyUncertain.checked ? "uncertain row or attribute" : "row or attribute";
    const emptyText = search.value.trim() ? `No ${subject} in this tab matches “${search.value.trim()}”.` : "No row in this tab is uncertain.";
    setRows(sortedRows, emptyText);
  }

  function selectTab(index) {
    showTab(index);
    updateAddress({
      section: section.id,
      tab: tabIds[index],
      search: search.value,
      uncertain: onlyUncertain.checked && "1",
      [`sort.${tabIds[index]}`]: order.value,
    });
  }

  if (!tables.length) {
    section.querySelector(".controls").hidden = true;
    return setRows([]);
  }
  tabNames.forEach((name, index) => (tabs.appendChild(element("button", "", name, element("small"))).onclick = () => selectTab(index)));
  search.oninput = () => {
    filterTables();
    selectTab(findBestTab());
  };
  onlyUncertain.onchange = () => {
    filterTables();
    selectTab(matches[tabIndex].rows.length ? tabIndex : findBestTab());
  };
  order.onchange = () => {
    sortKeys[tabIndex] = order.value;
    selectTab(tabIndex);
  };
  addExportButtons(list.parentNode, () => ({ name: tabIds[tabIndex], rows: buildPosteriorExport(tables[tabIndex], sortedRows, getAttributes) }));
  watchAddress((parameters) => {
    search.value = parameters.get("search") ?? "";
    onlyUncertain.checked = parameters.has("uncertain");
    sortKeys = tabIds.map((id) => parameters.get(`sort.${id}`) ?? "");
    filterTables();
    showTab(tabIds.includes(parameters.get("tab")) ? tabIds.indexOf(parameters.get("tab")) : findBestTab());
  });
}
