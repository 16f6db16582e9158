const INITIAL_SERIES_COUNT = 4;
const MAX_POINTS_PER_SERIES = 600;
// A series is current if its last point is within this fraction of the time axis from the end.
const CURRENT_FRACTION = 0.1;

/** Merges runs of points so that at most MAX_POINTS_PER_SERIES remain. Each merged interval covers all of its run's. */
function downsamplePoints(points) {
  const runLength = Math.ceil(points.length / MAX_POINTS_PER_SERIES);
  return Array.from({ length: Math.ceil(points.length / runLength) }, (_, index) => {
    const run = points.slice(index * runLength, (index + 1) * runLength);
    return {
      ...run[0],
      lastTime: run.at(-1).time,
      mean: run.reduce((total, { mean }) => total + mean, 0) / run.length,
      lower: Math.min(...run.map(({ lower }) => lower)),
      upper: Math.max(...run.map(({ upper }) => upper)),
    };
  });
}

/**
 * Draws the reals of `table` over time in `card`, for the series that the reader selects.
 * The view is stored in the address under names that begin with `parameterName`.
 */
function showTimeline(card, table, parameterName) {
  const { times, seriesCodes, seriesLabels, timeTitle, seriesTitle, isDate } = table.timeline;
  const attributes = table.attributes.filter(({ interval }) => interval);
  const updateChart = createChartView(card);
  const [attributeSelect, search, startSlider, chips] = ["select", "[list]", "[type=range]", ".tabs"].map(
    (selector) => card.querySelector(selector),
  );
  const sortedRows = times.map((_, row) => row).sort((left, right) => times[left] - times[right]);
  const rowsBySeries = seriesLabels.map(() => []);
  for (const row of sortedRows) rowsBySeries[seriesCodes[row]].push(row);
  const [firstTime, lastTime] = [times[sortedRows[0]], times[sortedRows.at(-1)]];
  const formatTime = (time) => (isDate ? new Date(time).toISOString().replace(/T00:00:00\.000Z|\.000Z|Z/, "").replace("T", " ") : `${time}`);
  const getLastMean = (code) => attributes[0].means[rowsBySeries[code].at(-1)] ?? -Number.MAX_VALUE;
  const isCurrent = (code) => times[rowsBySeries[code].at(-1)] >= lastTime - CURRENT_FRACTION * (lastTime - firstTime);
  const rankedCodes = [...seriesLabels.keys()].sort(
    (left, right) => isCurrent(right) - isCurrent(left) || getLastMean(right) - getLastMean(left),
  );
  const initialCodes = rankedCodes.length <= SERIES_COLORS.length ? rankedCodes : rankedCodes.slice(0, INITIAL_SERIES_COUNT);
  // The color of each selected series, in the order of selection.
  const selection = new Map();
  const getStartTime = () => firstTime + Number(startSlider.value) * (lastTime - firstTime);
  const getVisibleRows = (code, { means }, startTime) => rowsBySeries[code].filter((row) => times[row] >= startTime && means[row] !== null);

  function buildChip([code, color]) {
    const chip = element("button", "", element("i", "swatch"), seriesLabels[code], element("small", "", "×"));
    chip.firstChild.style.background = color;
    chip.ariaLabel = `Remove ${seriesLabels[code]}`;
    chip.onclick = () => selection.delete(code) && updateView();
    return chip;
  }

  function redraw() {
    const attribute = attributes[attributeSelect.selectedIndex];
    const { name, interval, means, lowers, uppers } = attribute;
    const points = [...selection].flatMap(([code, color]) => {
      const rows = getVisibleRows(code, attribute, getStartTime());
      const shared = { code, color, isIsolated: rows.length === 1 };
      return downsamplePoints(
        rows.map((row) => ({ ...shared, time: times[row], mean: means[row], lower: lowers[row], upper: uppers[row] })),
      );
    });
    const descriptions = points.map((point) => [
      ...(seriesTitle ? [[seriesTitle, seriesLabels[point.code]]] : []),
      [timeTitle, [...new Set([point.time, point.lastTime])].map(formatTime).join(" to ")],
      [name, formatReal(point.mean, point.upper - point.lower)],
      [`${formatMass(interval)} interval`, formatInterval(point)],
    ]);
    chips.replaceChildren(...(seriesTitle ? [...selection].map(buildChip) : []));
    updateChart(descriptions, (width) => renderTimeline(points, width, table.timeline));
  }

  function updateView() {
    redraw();
    updateAddress({
      section: card.closest("section").id,
      [`${parameterName}.attribute`]: attributeSelect.value,
      [`${parameterName}.start`]: Number(startSlider.value),
      [`${parameterName}.series`]: JSON.stringify([...selection.keys()].map((code) => seriesLabels[code])),
    });
  }

  function restoreView(parameters) {
    attributeSelect.selectedIndex = Math.max(0, attributes.findIndex(({ name }) => name === parameters.get(`${parameterName}.attribute`)));
    startSlider.value = Number(parameters.get(`${parameterName}.start`)) || 0;
    // The labels are matched as JSON strings and not parsed, so a truncated address cannot raise an error.
    const storedLabels = parameters.get(`${parameterName}.series`)?.matchAll(/"(?:[^"\\]|\\.)*"/g);
    const findCode = ([text]) => seriesLabels.findIndex((label) => JSON.stringify(label) === text);
    const codes = storedLabels ? Array.from(storedLabels, findCode).filter((code) => code >= 0) : initialCodes;
    selection.clear();
    codes.slice(0, SERIES_COLORS.length).forEach((code, index) => selection.set(code, SERIES_COLORS[index]));
    return redraw();
  }

  function buildExport() {
    const attribute = attributes[attributeSelect.selectedIndex];
    const { name, means, sds, lowers, uppers, errors } = attribute;
    const lines = [...selection.keys()].flatMap((code) =>
      getVisibleRows(code, attribute, getStartTime()).map((row) => [
        seriesLabels[code], formatTime(times[row]), name, means[row], sds[row], lowers[row], uppers[row], errors ? errors[row] : 0,
      ]),
    );
    const header = [seriesTitle ?? "class", timeTitle, "attribute", "mean", "sd", "lower", "upper", "error"];
    return { name: `${table.name} ${name}`, rows: [header, ...lines] };
  }

  function addSeries(code) {
    if (code < 0) return;
    search.value = "";
    if (selection.has(code)) return;
    if (selection.size === SERIES_COLORS.length) selection.delete(selection.keys().next().value);
    selection.set(code, SERIES_COLORS.find((color) => ![...selection.values()].includes(color)));
    updateView();
  }

  attributeSelect.append(...attributes.map(({ name }) => new Option(name)));
  attributeSelect.hidden = attributes.length < 2;
  attributeSelect.onchange = startSlider.onchange = updateView;
  search.hidden = !seriesTitle;
  for (const label of seriesLabels) card.querySelector("datalist").append(new Option("", label));
  search.onchange = () => {
    const text = splitWords(search.value).join(" ");
    const findSeries = (predicate) => rankedCodes.find((code) => predicate(splitWords(seriesLabels[code]).join(" ")));
    if (text) addSeries(findSeries((label) => label === text) ?? findSeries((label) => label.includes(text)) ?? -1);
  };
  addExportButtons(card, buildExport);
  return watchAddress(restoreView);
}
