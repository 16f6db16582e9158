// One function for each type of chart. It takes the records and the width in pixels, and returns the chart's elements.

/** Returns the bounds of `probability` ± `error`, or nulls if `error` is 0 or unknown. */
const getErrorBounds = ({ probability, error }) =>
  error && probability !== null ? [Math.max(0, probability - error), Math.min(1, probability + error)] : [null, null];

const getProbabilityValues = (record) => [record.probability, ...getErrorBounds(record)];

function renderChanges(records, width, { axes, valueTexts }) {
  const [rowHeight, isMean] = [58, axes.value === "mean"];
  const getBounds = isMean ? ({ lower, upper }) => [lower, upper] : getErrorBounds;
  const values = records.flatMap((record) => [record.baseline, record[axes.value], ...getBounds(record)]);
  const { svg, left, right, getX, addMarks } = createPlot("Each outcome at the baseline and in the scenario", {
    width,
    height: rowHeight * records.length,
    xScale: isMean ? createLinearScale(values) : createProbabilityScale(values),
    xTitle: `○ baseline ● scenario; ${isMean ? "with its interval" : "changes in points"}`,
  });
  addMarks(records.map((record, index) => {
    const [top, y] = [rowHeight * index, rowHeight * index + 48];
    const [baselineX, scenarioX, lowX, highX] = [record.baseline, record[axes.value], ...getBounds(record)].map(getX);
    const { scenario, outcome } = fitRowLabels(record, valueTexts[index], right - left);
    return createRecordGroup(
      index,
      createLine("row-track", left, y, right, y),
      createText("strong", left, top + 15, scenario, "start"),
      createText("axis", left, top + 32, outcome, "start"),
      applyColor(
        `var(--${record.delta < -1e-12 ? "fall" : record.delta > 1e-12 ? "accent" : "faint"})`,
        createText("strong", right, top + 15, valueTexts[index], "end"),
        createLine("connector", baselineX, y, scenarioX, y),
        createPoint("ring", baselineX, y, 4),
        createPoint("dot", scenarioX, y, 4.75),
      ),
      createLine("error-bar", lowX, y, highX, y),
    );
  }));
  return [svg];
}

function renderShares(records, width, { valueTexts }) {
  const rowHeight = 40;
  const { svg, left, right, getX, addMarks } = createPlot("The share of the worlds that gave each row", {
    width,
    height: rowHeight * records.length,
    xScale: createProbabilityScale(records.flatMap(getProbabilityValues)),
  });
  addMarks(records.map((record, index) => {
    const top = rowHeight * index;
    const [x, lowX, highX] = getProbabilityValues(record).map(getX);
    return createRecordGroup(
      index,
      createText("label", left, top + 12, fitRowLabels(record, valueTexts[index], right - left).outcome, "start"),
      createText("strong", right, top + 12, valueTexts[index], "end"),
      createRectangle("bar", left, top + 23.5, x - left, 9),
      createLine("error-bar", lowX, top + 28, highX, top + 28),
    );
  }));
  return [svg];
}

function renderHistogram(records, width, { axes }) {
  const { svg, getX, getY, addMarks } = createPlot("The share of the worlds that gave each value", {
    width,
    height: 260,
    xScale: createBandScale(records.map(({ value }) => value)),
    yScale: createProbabilityScale(records.flatMap(getProbabilityValues)),
    xTitle: axes.value,
  });
  const barWidth = 0.9 * (getX(1) - getX(0));
  addMarks(records.map((record, index) => {
    const [x, [y, lowY, highY]] = [getX(index), getProbabilityValues(record).map(getY)];
    const bar = createRectangle("bar", x - barWidth / 2, y, barWidth, getY(0) - y);
    return createRecordGroup(index, bar, createLine("error-bar", x, lowY, x, highY));
  }));
  return [svg];
}

/** Returns the text of a grid cell's probability in percent. Only a cell with no error can show 0 or 100. */
function formatGridCell({ probability, error }) {
  const isCertain = error === 0 && Number.isInteger(probability);
  const rounded = Math.round(100 * probability);
  return `${isCertain ? rounded : probability < 0.01 ? "<1" : probability > 0.99 ? ">99" : rounded}`;
}

function renderGrid(records, availableWidth, { axes }) {
  const [top, rowHeight] = [2 * AXIS_LINE_HEIGHT, 32];
  const { left, cellWidth, minWidth, rowTitle, rowLabels, columnLabels } = fitGridLabels(records, axes.row, availableWidth);
  const width = left + cellWidth * columnLabels.length;
  const [getX, getY] = [(rank) => left + cellWidth * (rank + 0.5), (rank) => top + rowHeight * (rank + 0.5)];
  const maxProbability = Math.max(...records.map(({ probability }) => probability));
  const cells = records.map((record, index) => {
    const [x, y, errorText] = [getX(record.column_rank), getY(record.row_rank), margin(record.error).trim()];
    const opacity = 0.04 + 0.96 * (record.probability / maxProbability) ** 0.7;
    const cell = createRectangle("grid-cell", x - cellWidth / 2 + 1, y - rowHeight / 2 + 1, cellWidth - 2, rowHeight - 2);
    cell.setAttribute("opacity", opacity);
    const texts = [createText("cell-value", x, errorText ? y - 5 : y, formatGridCell(record)), errorText && createText("cell-error", x, y + 8, errorText)];
    return createRecordGroup(index, cell, applyColor(opacity > 0.68 ? "var(--paper)" : "var(--ink)", texts));
  });
  const svg = createSvg(
    "The share of the worlds that gave each pair of values", width, top + rowHeight * rowLabels.length,
    createText("axis", left, 9, `${truncateMiddle(axes.column, (width - left) / 2, "12px")} (chances in percent)`, "start"),
    createText("axis", left - TICK_LABEL_GAP, top - 12, rowTitle, "end"),
    columnLabels.map((label, rank) => createText("axis x-tick", getX(rank), top - 12, label)),
    rowLabels.map((label, rank) => createText("y-tick", left - TICK_LABEL_GAP, getY(rank), label, "end")),
    createSvgElement("g", { class: "marks" }, cells),
  );
  svg.style.minWidth = `${minWidth}px`;
  return [svg];
}

function renderCalibration(records, width) {
  const scale = createProbabilityScale([1]);
  const { svg, getX, getY, addMarks } = createPlot("How often the forecasts of each size came true", {
    width, height: 380, xScale: scale, yScale: scale, xTitle: "forecast", yTitle: "came true", hasXGrid: true,
  });
  const states = [...new Set(records.map(({ state }) => state))];
  const maxCount = Math.max(...records.map(({ forecasts }) => forecasts));
  addMarks(
    createLine("diagonal", getX(0), getY(0), getX(1), getY(1)),
    records.map(({ state, forecast, forecasts, frequency, low, high }, index) =>
      applyColor(
        SERIES_COLORS[states.indexOf(state)],
        createLine("confidence-interval", getX(forecast), getY(low), getX(forecast), getY(high)),
        createRecordGroup(index, createPoint("dot", getX(forecast), getY(frequency), Math.sqrt(6 + (58 * forecasts) / maxCount))),
      ),
    ),
  );
  return [createLegend(states), svg];
}

function renderForecasts(records, width) {
  const { svg, getX, getY, addMarks } = createPlot("Each outcome against the mean and the interval of its forecast", {
    width,
    height: 340,
    xScale: createLinearScale(records.map(({ mean }) => mean)),
    yScale: createLinearScale(records.flatMap(({ lower, upper, mean, outcome }) => [lower, upper, mean, outcome])),
    xTitle: "forecast mean",
    yTitle: "outcome",
    hasXGrid: true,
  });
  addMarks(
    records.map(({ mean, lower, upper }, index) =>
      createRecordGroup(index, createLine("forecast-interval", getX(mean), getY(lower), getX(mean), getY(upper))),
    ),
    createPolyline("identity", records.map(({ mean }) => [getX(mean), getY(mean)])),
    records.map(({ mean, lower, upper, outcome }, index) => {
      const color = SERIES_COLORS[lower <= outcome && outcome <= upper ? 0 : 1];
      return createRecordGroup(index, applyColor(color, createPoint("dot", getX(mean), getY(outcome), 2.5)));
    }),
  );
  return [createLegend(["inside its interval", "outside"]), svg];
}

function renderScores(records, width) {
  const colors = ["var(--accent)", "var(--known)"];
  const getLosses = (record) => [record.log_loss, record.baseline_log_loss];
  const { svg, getX, getY, addMarks } = createPlot("The log loss of the model and of the baseline in each fold", {
    width,
    height: 240,
    xScale: createBandScale(records.map(({ fold }) => `${fold}`)),
    yScale: createLinearScale(records.flatMap(getLosses)),
    xTitle: "fold",
  });
  addMarks(records.map((record, index) => {
    const [x, [modelY, baselineY]] = [getX(index), getLosses(record).map(getY)];
    return createRecordGroup(
      index,
      applyColor("var(--edge)", createLine("connector", x, modelY, x, baselineY)),
      applyColor(colors[1], createPoint("dot", x, baselineY, 4.75)),
      applyColor(colors[0], createPoint("dot", x, modelY, 4.75)),
    );
  }));
  return [createLegend(["model", "baseline"], colors), svg];
}

/** Draws a line and a band through the `points` of each color, which must be in order of time. */
function renderTimeline(points, width, { timeTitle, isDate }) {
  const { svg, getX, getY, addMarks } = createPlot("The mean and the interval of each series over time", {
    width,
    height: 320,
    xScale: (isDate ? createDateScale : createPeriodScale)(points.map(({ time }) => time)),
    yScale: createLinearScale(points.flatMap(({ lower, mean, upper }) => [lower, mean, upper])),
    xTitle: timeTitle,
  });
  const allSeries = [...new Set(points.map(({ color }) => color))].map((color) => points.filter((point) => point.color === color));
  const getCoordinates = (series, field) => series.map((point) => [getX(point.time), getY(point[field])]);
  addMarks(
    allSeries.map((series) => {
      const outline = [...getCoordinates(series, "upper"), ...getCoordinates(series, "lower").reverse()];
      return applyColor(series[0].color, createPolyline(series.length > 1 ? "band" : "isolated-interval", outline));
    }),
    allSeries.map((series) => applyColor(series[0].color, createPolyline("series", getCoordinates(series, "mean")))),
    points.map(({ time, mean, color, isIsolated }, index) =>
      createRecordGroup(index, createSvgElement("circle", { cx: getX(time), cy: getY(mean), r: 3.5, fill: isIsolated ? color : "transparent" })),
    ),
  );
  return [svg];
}

const RENDERERS = {
  changes: renderChanges,
  shares: renderShares,
  histogram: renderHistogram,
  grid: renderGrid,
  calibration: renderCalibration,
  forecasts: renderForecasts,
  scores: renderScores,
};
