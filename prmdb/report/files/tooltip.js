const TOOLTIP_OFFSET = 16;

function hideTooltip() {
  document.getElementById("tooltip").hidden = true;
}

/** Shows the [name, text] pairs of `description` near the pointer of `event`, inside the viewport. */
function showTooltip(description, { clientX, clientY }) {
  const tooltip = document.getElementById("tooltip");
  tooltip.replaceChildren(...description.map(([name, text]) => element("div", "", `${name}: ${text}`)));
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = Math.max(0, Math.min(clientX - width / 2, document.documentElement.clientWidth - width));
  // It is above the pointer if it fits there, since a finger covers what is below.
  const top = clientY > height + TOOLTIP_OFFSET ? clientY - height - TOOLTIP_OFFSET : clientY + TOOLTIP_OFFSET;
  tooltip.style.translate = `${left + scrollX}px ${top + scrollY}px`;
}

/** The elements that have a tooltip. The attribute is an index into the chart's descriptions. */
const MARK_SELECTOR = "[data-index]";

function findNearestMark(container, { clientX, clientY }) {
  let [nearestMark, minDistance] = [null, Infinity];
  for (const mark of container.querySelectorAll(MARK_SELECTOR)) {
    const { left, right, top, bottom } = mark.getBoundingClientRect();
    const distance = Math.hypot(Math.max(left - clientX, clientX - right, 0), Math.max(top - clientY, clientY - bottom, 0));
    if (distance < minDistance) [nearestMark, minDistance] = [mark, distance];
  }
  return nearestMark;
}

/**
 * Shows the entry of `descriptions` at a mark's index: for the mark under a mouse, or the one nearest to a tap.
 * A touch that scrolls ends in `pointercancel`, and so shows nothing.
 */
function bindTooltip(container, descriptions) {
  const describeMark = (mark, event) => (mark ? showTooltip(descriptions[mark.dataset.index], event) : hideTooltip());
  container.onpointermove = (event) => event.pointerType === "mouse" && describeMark(event.target.closest(MARK_SELECTOR), event);
  container.onpointerleave = (event) => event.pointerType === "mouse" && hideTooltip();
  container.onpointerup = (event) => describeMark(event.target.closest(MARK_SELECTOR) ?? findNearestMark(container, event), event);
}
