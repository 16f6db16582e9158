const BARS_A_PAGE = 10;
// A page in a hidden frame has a width of 0.
const MIN_CHART_WIDTH = 200;

const LABEL_FIELDS = ["scenario", "outcome", "variable", "row", "column", "value", "state", "fold"];

const orBlank = (format) => (value) => (value === null ? "" : format(value));
const points = (delta) => `${delta < 0 ? "−" : "+"}${hundredths(Math.abs(delta))}`;
const loss = (value) => (value === null ? "infinite" : value.toFixed(4));
const share = (record) => percent(record.probability) + margin(record.error);

function change({ baseline, probability, delta, error }) {
  if (probability === null) return "impossible";
  if (baseline === null) return percent(probability) + margin(error);
  return (Math.abs(delta) < 1e-12 ? "no change" : points(delta)) + margin(error);
}

/** Describes a scenario's effect on the mean of a real. */
function describeMeanChange(record) {
  const { scenario, outcome, baseline, mean, delta, error, lower, upper } = record;
  const format = (value) => formatReal(value, upper - lower);
  const difference = delta ? `${delta < 0 ? "−" : "+"}${Number(Math.abs(delta).toPrecision(3))}` : "no change";
  const text = mean === null ? (outcome ? "NULL" : "impossible") : baseline === null ? format(mean) : difference;
  return [
    ["scenario", scenario],
    ["variable", outcome ?? ""],
    ["baseline", format(baseline)],
    ["mean", format(mean)],
    ["interval", mean === null ? "" : formatInterval(record)],
    ["change", text + formatRealError(error)],
  ];
}

/** For each chart type, a record in words: the columns of its table, and the lines of its tooltip. */
const WORDINGS = {
  changes: (record) => "mean" in record ? describeMeanChange(record) : [
    ["scenario", record.scenario],
    ["outcome", record.outcome ?? ""],
    ["baseline", orBlank(percent)(record.baseline)],
    ["probability", orBlank(percent)(record.probability)],
    ["change in points", change(record)],
  ],
  shares: (record) => [["row", record.outcome], ["probability", share(record)]],
  histogram: (record, axes) => [[axes.value, record.value], ["probability", share(record)]],
  grid: (record, axes) => [[axes.row, record.row], [axes.column, record.column], ["probability", share(record)]],
  calibration: (record) => [
    ["state", record.state],
    ["forecasts", counted(record.forecasts)],
    ["mean forecast", percent(record.forecast)],
    ["came true", percent(record.frequency)],
    ["95% interval", `${percent(record.low)} to ${percent(record.high)}`],
  ],
  forecasts: (record) => [
    ["variable", record.variable],
    ["forecast mean", formatReal(record.mean, record.upper - record.lower)],
    ["interval", formatInterval(record)],
    ["outcome", formatReal(record.outcome, 0)],
  ],
  scores: (record) => [
    ["fold", record.fold],
    ["rows", counted(record.rows)],
    ...("brier" in record ? [["Brier score", loss(record.brier)]] : []),
    ...("rmse" in record ? [["RMSE", formatReal(record.rmse, record.rmse)], ["coverage", percent(record.coverage)]] : []),
    ["baseline's log loss", loss(record.baseline_log_loss)],
    ["log loss", loss(record.log_loss)],
  ],
};

function tableOf(rows) {
  const line = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "", text)));
  const header = line("th", (rows[0] ?? []).map(([name]) => name));
  return element("table", "", header, ...rows.map((row) => line("td", row.map(([, text]) => text))));
}

/**
 * Returns a function that fills the chart and the table of `card`, and redraws the chart whenever its width changes.
 * That function takes the `descriptions` of the records, and `render`, which returns the chart's elements for a width.
 */
function createChartView(card) {
  const container = card.querySelector(".chart");
  let [renderChart, drawnWidth] = [() => [], 0];
  function redraw() {
    hideTooltip();
    drawnWidth = container.clientWidth;
    container.replaceChildren(...renderChart(Math.max(drawnWidth, MIN_CHART_WIDTH)));
  }
  addEventListener("resize", () => container.clientWidth === drawnWidth || redraw());
  return (descriptions, render) => {
    renderChart = descriptions.length ? render : () => [];
    card.querySelector(".numbers").replaceChildren(tableOf(descriptions));
    bindTooltip(container, descriptions);
    redraw();
  };
}

/** Returns a header and a line for each of `records`, with the label fields first. */
function buildChartExport(records, axes, firstRecord = {}) {
  const otherFields = Object.keys(firstRecord).filter((name) => !LABEL_FIELDS.includes(name) && !name.endsWith("_rank"));
  const fields = [...LABEL_FIELDS.filter((name) => name in firstRecord), ...otherFields];
  return [fields.map((name) => axes[name] ?? name), ...records.map((record) => fields.map((name) => record[name]))];
}

/** Explains why no record of a ranked chart matches `searchText`. */
function explainEmptySearch(records, searchText) {
  if (!("scenario" in records[0])) return `No simulated row in this chart matches “${searchText}”.`;
  return `No scenario in this chart is named “${searchText}” or has it as an outcome. The chart has only the outcomes that were asked for.`;
}

/** Draws a chart in `card`. Its search text is stored in the address under `parameterName`. */
function showChart(card, { chart_type: chartType, title, records, axes }, parameterName) {
  const isRanked = ["changes", "shares"].includes(chartType);
  const updateChart = createChartView(card);
  let matchingRecords = records;

  function redraw(pageRecords) {
    const descriptions = pageRecords.map((record) => WORDINGS[chartType](record, axes));
    const valueTexts = descriptions.map((description) => description.at(-1)[1]);
    updateChart(descriptions, (width) => RENDERERS[chartType](pageRecords, width, { axes, valueTexts }));
  }
  if (records.length) addExportButtons(card, () => ({ name: title, rows: buildChartExport(matchingRecords, axes, records[0]) }));

  if (!isRanked || (records.length && records.length <= BARS_A_PAGE)) return redraw(records);
  const setRecords = pager(card.querySelector(".pager"), BARS_A_PAGE, redraw);
  if (!records.length) return setRecords(records);
  const search = card.querySelector("[type=search]");
  let searchTexts;
  const buildPredicate = (text) => {
    searchTexts ??= records.map(({ scenario, outcome }) => buildSearchText(`${scenario ?? ""} ${outcome ?? ""}`));
    return (index) => searchTexts[index].includes(text);
  };
  function filterRecords() {
    const [indices, words] = [[...records.keys()], splitWords(search.value)];
    // Words that occur as a phrase select that phrase: `at risk` must not match `Kate` and `risk` separately.
    const phraseMatches = words.length > 1 ? indices.filter(buildPredicate(` ${words.join(" ")} `)) : [];
    matchingRecords = (phraseMatches.length ? phraseMatches : filterByWords(indices, words, buildPredicate)).map((index) => records[index]);
    return setRecords(matchingRecords, explainEmptySearch(records, search.value.trim()));
  }
  search.parentNode.hidden = false;
  search.oninput = () => {
    filterRecords();
    updateAddress({ section: card.closest("section").id, [parameterName]: search.value });
  };
  return watchAddress((parameters) => {
    search.value = parameters.get(parameterName) ?? "";
    return filterRecords();
  });
}
