const MILLION = 1e6;
const MOST_STATES_LISTED = 5;
const MOST_COLUMNS = 40;

/** Adds where each row's entries start, its mean, and whether it is in doubt. A text state counts as its place. */
function indexed(attribute) {
  if (attribute.interval) return indexReal(attribute);
  const { sizes, places, probabilities, errors, states, isNumeric } = attribute;
  const scores = states.map((state, at) => {
    if (state === "NULL" && at === states.length - 1) return NaN;
    return isNumeric ? Number(state) : attribute.isBoolean ? Number(state === "true") : at;
  });
  const starts = new Uint32Array(sizes.length + 1);
  const means = new Float64Array(sizes.length);
  const isUncertain = new Uint8Array(sizes.length);
  for (let row = 0, at = 0; row < sizes.length; row++) {
    let total = 0;
    let mass = 0;
    for (starts[row + 1] = at + sizes[row]; at < starts[row + 1]; at++) {
      if (probabilities[at] % MILLION || errors?.[at]) isUncertain[row] = 1;
      if (Number.isNaN(scores[places[at]])) continue;
      total += probabilities[at] * scores[places[at]];
      mass += probabilities[at];
    }
    means[row] = total / mass;
  }
  return { ...attribute, starts, means, isUncertain };
}

/** Like `indexed`, for a real. `minimum` and `maximum` are the ends of the scale that all its rows share. */
function indexReal(attribute) {
  const { lowers, uppers } = attribute;
  return {
    ...attribute,
    means: Float64Array.from(attribute.means, (mean) => mean ?? NaN),
    isUncertain: Uint8Array.from(lowers, (lower, row) => lower !== uppers[row]),
    minimum: lowers.reduce((minimum, lower) => Math.min(minimum, lower ?? Infinity), Infinity),
    maximum: uppers.reduce((maximum, upper) => Math.max(maximum, upper ?? -Infinity), -Infinity),
  };
}

function buildIntervalCell({ name, interval, means, lowers, uppers, errors, isUncertain, minimum, maximum }, row) {
  const heading = element("div", "heading", element("span", "name", name));
  if (!isUncertain[row]) {
    heading.append(element("span", "value", Number.isNaN(means[row]) ? "NULL" : formatReal(means[row], 0)));
    return element("div", "cell certain", heading);
  }
  const mean = formatReal(means[row], uppers[row] - lowers[row]);
  heading.append(element("span", "value", element("small", "", "mean "), mean, element("small", "", formatRealError(errors?.[row]))));
  const track = element("div", "track interval", element("div", "fill"));
  const lengths = { low: lowers[row] - minimum, size: uppers[row] - lowers[row] };
  for (const [property, length] of Object.entries(lengths)) {
    track.style.setProperty(`--${property}`, `${(100 * length) / (maximum - minimum)}%`);
  }
  const caption = `${formatMass(interval)}: ${formatInterval({ lower: lowers[row], upper: uppers[row] })}`;
  return element("div", "cell", heading, track, element("div", "ends", caption));
}

function entriesOf({ starts, places, states, probabilities, errors }, row) {
  return Array.from({ length: starts[row + 1] - starts[row] }, (_, offset) => {
    const at = starts[row] + offset;
    return { state: states[places[at]], share: probabilities[at] / MILLION, error: (errors?.[at] ?? 0) / MILLION };
  });
}

function bar({ share, error }, whole = 1) {
  const track = element("div", "track", element("div", "fill"), error ? element("div", "whisker") : null);
  const [low, high] = [Math.max(share - error, 0), Math.min(share + error, whole)];
  for (const [name, size] of Object.entries({ size: share, low, reach: high - low })) {
    track.style.setProperty(`--${name}`, `${(100 * size) / whole}%`);
  }
  return track;
}

const figure = ({ share, error }) => element("span", "value", percent(share), element("small", "", margin(error)));

function stateList(entries) {
  const list = element("div", "states");
  for (const entry of entries) list.append(element("span", "", entry.state), bar(entry), figure(entry));
  return list;
}

/** Numbers stand at their own distances. Too many states are pooled, and a pool's error is not known. */
function columnsOf(entries, isNumeric) {
  let places = entries.map((entry, at) => (isNumeric ? Number(entry.state) : at));
  if (!places.every(Number.isFinite)) places = entries.map((_, at) => at);
  const gap = places.slice(1).reduce((least, place, at) => Math.min(least, place - places[at]), Infinity);
  const steps = Math.round((places.at(-1) - places[0]) / gap) + 1;
  const pooled = Math.ceil(steps / MOST_COLUMNS);
  const columns = Array.from({ length: Math.ceil(steps / pooled) }, () => ({ share: 0, error: 0 }));
  entries.forEach(({ share, error }, at) => {
    const column = columns[Math.floor(Math.round((places[at] - places[0]) / gap) / pooled)];
    column.share += share;
    column.error = pooled > 1 ? 0 : error;
  });
  return columns;
}

function histogram(entries, isNumeric) {
  const columns = columnsOf(entries, isNumeric);
  const whole = Math.max(...columns.map(({ share, error }) => share + error));
  const ends = [entries[0], entries.at(-1)].map(({ state }) => element("span", "", brief(state, isNumeric)));
  const picture = element("div", "columns", ...columns.map((column) => bar(column, whole)));
  const details = element("details", "", element("summary", "", picture, element("div", "ends", ...ends)));
  details.firstChild.title = details.firstChild.ariaLabel = "Show each state";
  details.addEventListener("toggle", () => details.append(stateList(entries)), { once: true });
  return details;
}

function brief(number, isNumeric = true) {
  if (!isNumeric || !Number.isFinite(Number(number))) return number;
  const digits = Math.abs(number) < 0.01 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 2 };
  return Number(number).toLocaleString("en", { ...digits, useGrouping: false });
}

function cell(attribute, row) {
  if (attribute.interval) return buildIntervalCell(attribute, row);
  const entries = entriesOf(attribute, row);
  const heading = element("div", "heading", element("span", "name", attribute.name));
  const made = element("div", "cell", heading);
  const likeliest = entries.reduce((best, entry) => (entry.share > best.share ? entry : best));
  if (!attribute.isUncertain[row]) {
    made.classList.add("certain");
    heading.append(element("span", "value", likeliest.state));
    made.append(bar({ share: attribute.isBoolean ? attribute.means[row] || 0 : 1, error: 0 }));
  } else if (attribute.isBoolean && entries.length === 2 && entries[1].state === "true") {
    heading.append(figure(entries[1]));
    made.append(bar(entries[1]));
  } else {
    const hasMean = attribute.isNumeric && Number.isFinite(attribute.means[row]);
    if (hasMean) heading.append(element("span", "value", element("small", "", "mean "), brief(attribute.means[row])));
    else if (entries.length > MOST_STATES_LISTED) heading.append(element("span", "value", `${likeliest.state} `, figure(likeliest)));
    made.append(entries.length > MOST_STATES_LISTED ? histogram(entries, attribute.isNumeric) : stateList(entries));
  }
  return made;
}
