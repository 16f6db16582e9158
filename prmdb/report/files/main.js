// Below this share of its size the class graph cannot be read, so it scrolls instead.
const SMALLEST_SCALE = 0.5;

async function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function main() {
  const picture = document.querySelector(".picture svg");
  picture?.style.setProperty("--least-width", `${picture.getAttribute("width") * SMALLEST_SCALE}px`);
  const { tables, charts } = await unpacked(document.getElementById("data").textContent);
  showPosteriors(document.getElementById("posteriors"), tables);
  const timelineTables = tables.filter(({ timeline }) => timeline);
  addEventListener("pointerdown", hideTooltip);
  document.querySelectorAll("figure").forEach((card, index) => showChart(card, charts[index], `chart${index + 1}`));
  document.querySelectorAll(".timeline").forEach((card, index) => showTimeline(card, timelineTables[index], `timeline${index + 1}`));
  bindSectionLinks();
}

main().finally(() => (document.body.dataset.ready = ""));
