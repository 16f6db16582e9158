// The SVG marks and axes of the charts. Lengths are in pixels, and page.css has the colors and fonts of each class.

const SERIES_COLORS = ["accent", "fall", "third", "fourth", "fifth", "sixth"].map((name) => `var(--${name})`);
// The space around a plot area, for a point on its edge.
const PLOT_PADDING = 8;
const AXIS_LINE_HEIGHT = 22;
const TICK_LABEL_GAP = 6;

/** Returns an SVG element, or null if a numeric attribute is not finite. Strings in `children` become text nodes. */
function createSvgElement(tag, attributes, ...children) {
  if (Object.values(attributes).some((value) => typeof value === "number" && !Number.isFinite(value))) return null;
  const svgElement = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) svgElement.setAttribute(name, value);
  svgElement.append(...children.flat(Infinity).filter(Boolean));
  return svgElement;
}

function createSvg(description, width, height, ...children) {
  return createSvgElement("svg", { role: "img", "aria-label": description, viewBox: `0 0 ${width} ${height}` }, children);
}

const createLine = (className, x1, y1, x2, y2) => createSvgElement("line", { class: className, x1, y1, x2, y2 });
const createPoint = (className, cx, cy, r) => createSvgElement("circle", { class: className, cx, cy, r });
const createRectangle = (className, x, y, width, height) => createSvgElement("rect", { class: className, x, y, width, height, rx: 2 });
const createText = (className, x, y, text, anchor = "middle") =>
  createSvgElement("text", { class: className, x, y, "text-anchor": anchor }, text);
const createPolyline = (className, points) =>
  createSvgElement("polyline", { class: className, points: points.filter((point) => point.every(Number.isFinite)).join(" ") });
const applyColor = (color, ...marks) => createSvgElement("g", { color }, marks);

/** Groups the `marks` of the record at `index`, whose tooltip they show. */
const createRecordGroup = (index, ...marks) => createSvgElement("g", { "data-index": index }, marks);

/** Returns an HTML legend for `labels`, which have the `colors` at the same indices. */
function createLegend(labels, colors = SERIES_COLORS) {
  const createEntry = (label, index) => {
    const swatch = element("i", "swatch");
    swatch.style.background = colors[index];
    return element("li", "", swatch, truncateMiddle(label, 160, "12px"));
  };
  return element("ul", "legend", ...labels.map(createEntry));
}

/** Returns the labels of every nth of `ticks`, for the least n at which they do not overlap, within [0, `width`]. */
function createHorizontalLabels(ticks, getX, y, width) {
  const boxes = ticks.map(({ value, label }) => {
    const text = truncateMiddle(label, 180, "12px");
    const halfWidth = measureText(text, "12px") / 2;
    return { text, halfWidth, x: Math.max(halfWidth, Math.min(getX(value), width - halfWidth)) };
  });
  const overlapsPrevious = ({ x, halfWidth }, index, all) =>
    index > 0 && x - halfWidth < all[index - 1].x + all[index - 1].halfWidth + TICK_LABEL_GAP;
  let visibleBoxes = boxes;
  for (let stride = 2; visibleBoxes.some(overlapsPrevious); stride++) visibleBoxes = boxes.filter((_, index) => index % stride === 0);
  return visibleBoxes.map(({ text, x }) => createText("axis x-tick", x, y, text));
}

/**
 * Returns an `svg` with axes, and `getX` and `getY`, which map values to pixels. `addMarks` draws over the axes.
 * `width` includes the axes, and `height` is that of the plot area. Without `yScale` there is no vertical axis.
 */
function createPlot(description, { width, height, xScale, yScale, xTitle, yTitle, hasXGrid }) {
  const yTicks = yScale?.ticks ?? [];
  const yLabelWidth = Math.max(0, ...yTicks.map(({ label }) => measureText(label, "12px")));
  const [left, right] = [(yTitle ? AXIS_LINE_HEIGHT : 0) + yLabelWidth + PLOT_PADDING, width - PLOT_PADDING];
  const top = yScale ? PLOT_PADDING : 0;
  const bottom = top + height;
  const getX = (value) => left + (right - left) * xScale.getFraction(value);
  const getY = (value) => bottom - height * yScale.getFraction(value);
  const labelY = bottom + 15;
  const svg = createSvg(
    description, width, bottom + AXIS_LINE_HEIGHT * (xTitle ? 2 : 1) + 2,
    yTicks.map(({ value, label }) => [
      createLine("grid-line", left, getY(value), right, getY(value)),
      createText("axis y-tick", left - TICK_LABEL_GAP, getY(value), label, "end"),
    ]),
    hasXGrid && xScale.ticks.map(({ value }) => createLine("grid-line", getX(value), top, getX(value), bottom)),
    createHorizontalLabels(xScale.ticks, getX, labelY, width),
    xTitle && createText("axis", (left + right) / 2, labelY + AXIS_LINE_HEIGHT, truncateMiddle(xTitle, right - left, "12px")),
    yTitle && createSvgElement("g", { transform: "rotate(-90)" }, createText("axis", -top - height / 2, PLOT_PADDING, yTitle)),
  );
  return { svg, left, right, getX, getY, addMarks: (...marks) => svg.append(createSvgElement("g", { class: "marks" }, marks)) };
}
