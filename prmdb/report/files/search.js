const WORD_SEPARATORS = /[\s_\-.,:;/='"’()[\]]+/;
const INSTANCE_PATTERN = /^([^[]*)\[(.*)\]([^\]]*)$/s;
// The weights of the parts of a match, which rank the tabs.
const MATCH_SCORES = { className: 8, attributeName: 4, wholeKey: 2, ownText: 1 };

const foldText = (text) => (/^[ -~]*$/.test(text) ? text : text.normalize("NFKD").replace(/\p{M}/gu, "")).toLowerCase();

const splitWords = (text) => foldText(text).split(WORD_SEPARATORS).filter(Boolean);

/** Returns the words of `text` with a space around each, so that `includes` can test for a whole word. */
const buildSearchText = (text) => (/^\d+$/.test(text) ? ` ${text} ` : ` ${splitWords(text).join(" ")} `);

/** Returns the same text for `at_risk`, `atRisk` and `at risk`. */
const normalizeName = (name) => splitWords(name).join("");

const isDigits = (word) => /^\d+$/.test(word);

const unquoteKey = (key) => key.replace(/'((?:[^']|'')*)'/g, (_, text) => text.replaceAll("''", "'"));

/**
 * Returns the `indices` that match all of `words`. `buildPredicate(text)` tests whether an index contains `text`.
 * Numbers match as part of the whole phrase if possible, then as whole words, and only then as substrings.
 */
function filterByWords(indices, words, buildPredicate) {
  const wholeNumbers = words.map((word) => (isDigits(word) ? ` ${word} ` : word));
  for (const texts of words.some(isDigits) ? [[` ${words.join(" ")} `], wholeNumbers, words] : [words]) {
    const matches = texts.reduce((remaining, text) => remaining.filter(buildPredicate(text)), indices);
    if (matches.length) return matches;
  }
  return [];
}

/** Adds the normalized names and row texts that `searchTable` reads. */
function indexTable(table) {
  return {
    ...table,
    classNames: table.name ? ["", "s", "es"].map((suffix) => normalizeName(table.name) + suffix) : [],
    attributes: table.attributes.map((attribute) => ({ ...attribute, normalizedName: normalizeName(attribute.name) })),
    rowTexts: table.keys.map((key, row) => buildSearchText(table.labels?.[row] ? `${key} ${table.labels[row]}` : key)),
  };
}

/** Returns a predicate on rows: whether their key, their label or a row that they refer to contains `text`. */
function buildRowPredicate({ rowTexts, references }, text) {
  const masks = references.map((reference) => {
    reference.searchTexts ??= reference.labels.map((label) => buildSearchText(`${reference.name} ${label}`));
    return reference.searchTexts.map((searchText) => searchText.includes(text));
  });
  return (row) => rowTexts[row].includes(text) || masks.some((mask, index) => mask[references[index].codes[row]]);
}

/** Splits `words` into the class name, attribute names and `otherWords`. A name is the longest run that spells it. */
function parseNames(table, words) {
  const parsed = { hasClassName: false, namedAttributes: new Set(), otherWords: [] };
  for (let start = 0, end; start < words.length; start = end) {
    for (end = words.length; end > start; end--) {
      const name = words.slice(start, end).join("");
      if (!parsed.hasClassName && table.classNames.includes(name)) {
        parsed.hasClassName = true;
        break;
      }
      let attributes = table.attributes.filter(({ normalizedName }) => normalizedName === name);
      // Several words may be an incomplete name, as in `at ri`.
      if (!attributes.length && end > start + 1 && !words.slice(start, end).some(isDigits)) {
        attributes = table.attributes.filter(({ normalizedName }) => normalizedName.startsWith(name));
      }
      attributes.forEach((attribute) => parsed.namedAttributes.add(attribute));
      if (attributes.length) break;
    }
    if (end === start) parsed.otherWords.push(words[end++]);
  }
  return parsed;
}

/** Returns the rows of `table` whose key is `keyText`, as it is written between brackets. */
function findRowsByKey(table, keyText) {
  const normalizeKey = (key) => foldText(unquoteKey(key)).trim().replace(/\s*,\s*/g, ",");
  const [searchText, key] = [buildSearchText(unquoteKey(keyText)), normalizeKey(keyText)];
  const isMatch = (row) => table.rowTexts[row].startsWith(searchText) && normalizeKey(table.keys[row]) === key;
  return [...table.keys.keys()].filter(isMatch);
}

/**
 * Returns the `rows` and `attributes` of `table` that match `searchText`, and a `score` for the quality of the match.
 * `allClassNames` are never read as part of an attribute's name: `printer` does not select `has_printer`.
 */
function searchTable(table, searchText, allClassNames) {
  const [, prefix, keyText, suffix] = searchText.match(INSTANCE_PATTERN) ?? [];
  const isInstance = Boolean(table.name && keyText?.trim());
  const { hasClassName, namedAttributes, otherWords } = parseNames(table, splitWords(isInstance ? `${prefix} ${suffix}` : searchText));
  let rows = isInstance ? findRowsByKey(table, keyText) : [...table.keys.keys()];
  if (isInstance && !hasClassName && allClassNames.includes(normalizeName(prefix))) rows = [];
  let attributes = namedAttributes.size ? table.attributes.filter((attribute) => namedAttributes.has(attribute)) : table.attributes;

  const rowWords = [];
  for (const word of otherWords) {
    const hasWord = ({ name }) => buildSearchText(name).includes(` ${word} `);
    const isAllowed = !table.name || !(allClassNames.includes(word) || isDigits(word));
    const candidates = isAllowed ? attributes.filter(isDigits(word) ? hasWord : ({ normalizedName }) => normalizedName.includes(word)) : [];
    // A whole word of an attribute's name takes precedence over a substring of a row's.
    const rowText = candidates.some(hasWord) ? ` ${word} ` : word;
    if (candidates.length && !(table.name && rows.some(buildRowPredicate(table, rowText)))) attributes = candidates;
    else rowWords.push(word);
  }

  let score = hasClassName * MATCH_SCORES.className + Boolean(namedAttributes.size) * MATCH_SCORES.attributeName;
  if (rowWords.length) {
    rows = table.name ? filterByWords(rows, rowWords, (text) => buildRowPredicate(table, text)) : [];
    const phrase = ` ${rowWords.join(" ")} `;
    const hasPhrase = (text) => text && buildSearchText(text) === phrase;
    const exactRows = rows.filter((row) => table.rowTexts[row].includes(phrase) && [table.keys[row], table.labels?.[row]].some(hasPhrase));
    if (exactRows.length) {
      score += MATCH_SCORES.wholeKey;
      rows = hasClassName || rowWords.every(isDigits) ? exactRows : [...new Set([...exactRows, ...rows])];
    } else if (hasClassName && rowWords.every(isDigits)) {
      // In `printer 12`, the number is the printer's own, and not that of its room.
      rows = rows.filter((row) => table.rowTexts[row].includes(phrase));
    }
    if (rows.some((row) => table.rowTexts[row].includes(rowWords[0]))) score += MATCH_SCORES.ownText;
  }
  return { rows, attributes, score };
}
