const FORMULA_PREFIX = /^\s*[=+\-@＝＋－＠]|^[\t\r]/;
const NEGATIVE_NUMBER = /^-\d+(\.\d+)?(e[+-]?\d+)?$/;
// Without it, Excel reads a CSV file in the system's legacy encoding.
const BYTE_ORDER_MARK = "\ufeff";
const STATUS_DURATION_MS = 2000;

/** Formats one field. A text that a spreadsheet would evaluate as a formula gets a leading apostrophe. */
function formatField(value, delimiter) {
  if (typeof value !== "string") return Number.isFinite(value) ? `${value}` : "";
  const text = FORMULA_PREFIX.test(value) && !NEGATIVE_NUMBER.test(value) ? `'${value}` : value;
  return /["\t\r\n]/.test(text) || (delimiter === "," && /[,;]/.test(text)) ? `"${text.replaceAll('"', '""')}"` : text;
}

const formatRows = (rows, delimiter) => rows.map((row) => `${row.map((value) => formatField(value, delimiter)).join(delimiter)}\r\n`).join("");

/** Adds Copy and Download buttons to `card`. `getTable` returns a file `name` and `rows`, the first being the header. */
function addExportButtons(card, getTable) {
  const [copyButton, downloadButton] = ["Copy", "Download CSV"].map((text) => element("button", "", text));
  const status = element("span");
  status.role = "status";
  copyButton.onclick = async () => {
    const { rows } = getTable();
    try {
      await navigator.clipboard.writeText(formatRows(rows, "\t"));
      status.textContent = `Copied ${counted(rows.length - 1)} row${rows.length === 2 ? "" : "s"}.`;
      setTimeout(() => (status.textContent = ""), STATUS_DURATION_MS);
    } catch {
      status.textContent = "The browser denied access to the clipboard. Use Download CSV.";
    }
  };
  downloadButton.onclick = () => {
    const { name, rows } = getTable();
    const link = element("a");
    link.href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, formatRows(rows, ",")], { type: "text/csv" }));
    link.download = `${name.replace(/[^\p{L}\p{N}]+/gu, "_").slice(0, 80)}.csv`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  };
  card.append(element("div", "export", copyButton, downloadButton, status));
}
