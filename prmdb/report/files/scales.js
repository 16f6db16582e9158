// A scale has `getFraction`, which maps a value to its position in [0, 1] or null to NaN, and `ticks` of {value, label}.

const [SECOND_MS, MINUTE_MS, HOUR_MS, DAY_MS, MONTH_MS] = [1e3, 6e4, 36e5, 864e5, 2_629_746e3];
const TIME_STEPS_MS = [
  ...[SECOND_MS, MINUTE_MS].flatMap((unit) => [1, 5, 15, 30].map((count) => count * unit)),
  ...[1, 3, 6, 12].map((count) => count * HOUR_MS),
  ...[1, 2, 7, 14].map((count) => count * DAY_MS),
  ...[1, 3, 6, 12].map((count) => count * MONTH_MS),
];

/** Returns the one of `steps` whose ratio to `target` is nearest to 1. */
function findNearestStep(steps, target) {
  const getDistance = (step) => Math.abs(Math.log(step / target));
  return steps.reduce((nearest, step) => (getDistance(step) < getDistance(nearest) ? step : nearest));
}

/** Rounds `target` to 1, 2 or 5 times a power of ten. */
function roundStep(target) {
  const exponent = Math.floor(Math.log10(target));
  return findNearestStep([1, 2, 5, 10].map((digit) => Number(`${digit}e${exponent}`)), target);
}

/** Returns the multiples of `step` from `low` to `high`. */
function listMultiples(low, high, step) {
  const [first, last] = [Math.ceil(low / step - 1e-9), Math.floor(high / step + 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

/** Returns the minimum and maximum of the finite `values`. If they are equal up to rounding, it adds a margin. */
function computeExtent(values) {
  const finiteValues = values.filter(Number.isFinite);
  if (!finiteValues.length) return [0, 1];
  const [low, high] = [Math.min(...finiteValues), Math.max(...finiteValues)];
  if (high - low > 1e-13 * Math.abs(high)) return [low, high];
  const padding = Math.abs(high) / 10 || 1;
  return [low - padding, high + padding];
}

/** Formats `value` with the digits that distinguish multiples of `step`. */
function formatTick(value, step, useGrouping) {
  const stepExponent = Math.floor(Math.log10(step) + 1e-9);
  if (value && (stepExponent < -6 || stepExponent > 9)) {
    return value.toExponential(Math.floor(Math.log10(Math.abs(value)) + 1e-9) - stepExponent).replace(/^-/, "−");
  }
  const digitCount = stepExponent < -6 ? 0 : Math.max(0, -stepExponent);
  return value.toLocaleString("en", { minimumFractionDigits: digitCount, maximumFractionDigits: digitCount, useGrouping }).replace("-", "−");
}

function createContinuousScale(low, high, tickValues, formatLabel) {
  return {
    getFraction: (value) => ((value ?? NaN) - low) / (high - low),
    ticks: tickValues.map((value) => ({ value, label: formatLabel(value) })),
  };
}

/** Returns a scale that covers `values`, and that begins and ends at a tick. */
function createLinearScale(values, formatLabel = (value, step) => formatTick(value, step, true)) {
  const [low, high] = computeExtent(values);
  const step = roundStep((high - low) / 5);
  const [start, end] = [Math.floor(low / step + 1e-9) * step, Math.ceil(high / step - 1e-9) * step];
  const tickValues = listMultiples(start - step / 2, end + step / 2, step);
  return createContinuousScale(start, end, tickValues, (value) => formatLabel(value, step));
}

/** Returns a scale in percent from 0 to the largest of `probabilities`, or to 100% if none is positive. */
function createProbabilityScale(probabilities) {
  const maximum = Math.max(0, ...probabilities.filter(Number.isFinite)) || 1;
  return createLinearScale([0, maximum], (value, step) => `${formatTick(100 * value, 100 * step, false)}%`);
}

/** Returns a scale with one band for each of `labels`. Its values are their indices. */
function createBandScale(labels) {
  return createContinuousScale(-0.5, labels.length - 0.5, [...labels.keys()], (index) => labels[index]);
}

/** Returns the first and the last of `times`, with `padding` on each side if they are equal. */
function computeTimeExtent(times, padding) {
  const [first, last] = [Math.min(...times), Math.max(...times)];
  return first < last ? [first, last] : [first - padding, last + padding];
}

/** Returns a scale that spans exactly `times`, which are numbers such as years or rounds. */
function createPeriodScale(times) {
  const [low, high] = computeTimeExtent(times, 1);
  const step = Math.max(roundStep((high - low) / 8), times.every(Number.isInteger) ? 1 : 0);
  return createContinuousScale(low, high, listMultiples(low, high, step), (value) => formatTick(value, step, false));
}

/** Returns a scale that spans exactly `times`, in milliseconds since the epoch, with ticks on calendar units in UTC. */
function createDateScale(times) {
  const [low, high] = computeTimeExtent(times, DAY_MS);
  const minStep = times.every((time) => time % DAY_MS === 0) ? DAY_MS : 1;
  const target = Math.max((high - low) / 8, minStep);
  const step = target < SECOND_MS ? roundStep(target) : findNearestStep(TIME_STEPS_MS, target);
  // A label is a slice of the ISO text without the year's sign: 2024-01-31 23:59:59.999.
  const createScale = (tickValues, start, end) =>
    createContinuousScale(low, high, tickValues, (time) => new Date(time).toISOString().slice(-24).replace("T", " ").slice(start, end));
  if (step < MONTH_MS) {
    const slice = step >= DAY_MS ? [0, 10] : step >= HOUR_MS ? [5, 16] : [11, step >= MINUTE_MS ? 16 : step >= SECOND_MS ? 19 : 23];
    return createScale(listMultiples(low, high, step), ...slice);
  }
  const monthStep = step < 12 * MONTH_MS ? step / MONTH_MS : 12 * Math.max(1, roundStep(target / (12 * MONTH_MS)));
  const getMonthIndex = (time) => 12 * new Date(time).getUTCFullYear() + new Date(time).getUTCMonth();
  const monthStarts = listMultiples(getMonthIndex(low), getMonthIndex(high), monthStep).map((index) => new Date(0).setUTCFullYear(0, index));
  return createScale(monthStarts.filter((time) => time >= low), 0, monthStep < 12 ? 7 : 4);
}
