// Fits the labels of a chart to its width. A text loses its middle, since its end often identifies it.

const GRID_CELL_WIDTH = { minimum: 36, forLabel: 96 };
const textContext = document.createElement("canvas").getContext("2d");

function measureText(text, font) {
  textContext.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return textContext.measureText(text).width;
}

/** Replaces the middle of `text` with an ellipsis, so that it is at most `maxWidth` pixels wide in `font`. */
function truncateMiddle(text, maxWidth, font) {
  if (text === null || measureText(text, font) <= maxWidth) return text;
  const characters = [...text];
  const shorten = (count) => [...characters.slice(0, count >> 1), "…", ...characters.slice(characters.length - count + (count >> 1))].join("");
  let [low, high] = [0, characters.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (measureText(shorten(middle), font) <= maxWidth) low = middle;
    else high = middle - 1;
  }
  return shorten(low);
}

/** Returns the labels of one row of a ranked chart that is `width` pixels wide, with `valueText` at its right. */
function fitRowLabels({ scenario, outcome }, valueText, width) {
  const remainingWidth = width - measureText(valueText, "600 13px") - 16;
  if (scenario === undefined) return { outcome: truncateMiddle(outcome, remainingWidth, "13px") };
  return { scenario: truncateMiddle(scenario, remainingWidth, "600 13px"), outcome: truncateMiddle(outcome, width, "12px") };
}

/** Returns the axis labels of a grid by rank, its `left` margin, and the `minWidth` at which each cell fits its text. */
function fitGridLabels(records, rowTitle, width) {
  const [rowLabels, columnLabels] = [[], []];
  for (const record of records) [rowLabels[record.row_rank], columnLabels[record.column_rank]] = [record.row, record.column];
  const measureWidest = (labels) => Math.max(...labels.map((label) => measureText(label, "12px")));
  const labelWidth = Math.min(measureWidest([rowTitle, ...rowLabels]), width / 3);
  const minCellWidth = Math.max(GRID_CELL_WIDTH.minimum, Math.min(measureWidest(columnLabels) + 6, GRID_CELL_WIDTH.forLabel));
  const left = labelWidth + 10;
  const cellWidth = Math.max(minCellWidth, (width - left) / columnLabels.length);
  return {
    left,
    cellWidth,
    minWidth: left + minCellWidth * columnLabels.length,
    rowTitle: truncateMiddle(rowTitle, labelWidth, "12px"),
    rowLabels: rowLabels.map((label) => truncateMiddle(label, labelWidth, "12px")),
    columnLabels: columnLabels.map((label) => truncateMiddle(label, cellWidth - 5, "12px")),
  };
}
