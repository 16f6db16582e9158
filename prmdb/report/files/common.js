"use strict";

/** Children that are strings become text nodes, so nothing here is ever read as markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

const counted = (count) => count.toLocaleString("en");

const hundredths = (share) => (share < 0.001 ? Number((share * 100).toPrecision(2)) : (share * 100).toFixed(1));

/** Rounding never makes the unlikely look impossible, or the likely look certain. */
function percent(share) {
  if (share === 0 || share >= 1) return `${Math.round(share * 100)}%`;
  if (share < 0.00001) return "<0.001%";
  return share > 0.999 ? ">99.9%" : `${hundredths(share)}%`;
}

/** In points, rounded up, so that no error is understated. */
function margin(error) {
  if (!error) return "";
  const decimals = Math.max(1, -Math.floor(Math.log10(error * 100)));
  return ` ±${(Math.ceil(error * 10 ** (decimals + 2) - 1e-9) / 10 ** decimals).toFixed(decimals)}`;
}

/** Formats `value` with the decimals that show three digits of `spread`, or in full if `spread` is 0. */
function formatReal(value, spread) {
  if (value === null) return "";
  if (!spread) return `${Number(value.toPrecision(10))}`;
  return value.toFixed(Math.min(Math.max(2 - Math.floor(Math.log10(spread)), 0), 20));
}

const formatRealError = (error) => (error ? ` ±${Number(error.toPrecision(2))}` : "");

const formatInterval = ({ lower, upper }) => [lower, upper].map((end) => formatReal(end, upper - lower)).join(" to ");

const formatMass = (mass) => `${Number((100 * mass).toPrecision(10))}%`;

/** Shows a long list a page at a time. Returns the function that sets the list, and the message for an empty one. */
function pager(place, pageSize, show) {
  const status = element("span");
  const [back, next] = ["Previous", "Next"].map((text) => element("button", "", text));
  let items = [];
  let start = 0;
  let emptyText;
  function turnTo(first) {
    start = first;
    const end = Math.min(start + pageSize, items.length);
    status.textContent = items.length ? `${counted(start + 1)}–${counted(end)} of ${counted(items.length)}` : emptyText;
    back.disabled = start === 0;
    next.disabled = end === items.length;
    back.hidden = next.hidden = items.length <= pageSize;
    return show(items.slice(start, end));
  }
  function turnBy(step) {
    turnTo(start + step);
    if (place.parentNode.getBoundingClientRect().top < 0) place.parentNode.scrollIntoView();
  }
  status.role = "status";
  back.onclick = () => turnBy(-pageSize);
  next.onclick = () => turnBy(pageSize);
  place.append(status, back, next);
  return (all, message = "Nothing to show.") => {
    emptyText = message;
    items = all;
    return turnTo(0);
  };
}
