"""Recognition of a wide table, such as a gradebook, which has a row for each person and a column for each question."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb.scaffold.cell_values import convert_marks, is_blank, parse_number
from prmdb.scaffold.name_heuristics import is_key_name, split_words
from prmdb.scaffold.profiles import TableProfile
from prmdb.scaffold.roles import EXACT_NAME_MATCH, NO_NAME_MATCH, ColumnRole
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

_MIN_QUESTIONS = 3
_HEAD_ROWS, _EDGE_ROWS = 5000, 8
_MAX_NON_NUMERIC_FRACTION = 0.25
# A column is on another scale if its maximum differs from the median of the columns' maxima by more than this factor.
_MAX_SCALE_RATIO = 3
_MAXIMA_LABEL = re.compile(r"(total )?(points possible|possible points|max(imum)? (points|marks?|scores?)|out of)")
_SUMMARY_LABEL = re.compile(
    r"((class|overall|group|grand|item|question) )?"
    r"(average|avg|mean|median|total|sum|maximum|minimum|std ?dev|standard deviation)s?( scores?)?"
)
# "Key" alone is also a surname.
_ANSWER_KEY_LABEL = re.compile(r"KEY|key|(?i:answer[ _]?key|correct[ _]answers?|answers)")
_HEADER_MAXIMUM = re.compile(
    r"(?:\s/|out of)\s*(\d+(?:[.,]\d+)?)\W*$|[(\[](\d+(?:[.,]\d+)?) ?(?:pts|points|marks)[)\]]"
    r"|(?:\[Total Pts: |MaxPoints:)(\d+(?:[.,]\d+)?)"
)
# What Blackboard and Brightspace append to the name of a column.
_HEADER_METADATA = re.compile(r" \[Total Pts: .*|( Points Grade)? <[^<>]*>$")
# Gradescope gives the maximum of each assignment in a column with this suffix.
_MAXIMUM_SUFFIX = " - Max Points"
# Canvas marks each computed column with this text, in the row of maxima.
_READ_ONLY_MARKER = "(read only)"
_NUMBERED_NAME = re.compile(r"(\D*)\d")
_QUESTION_PREFIXES = {"", "q", "qn", "question", "item", "quiz", "task", "problem", "exercise", "hw", "homework"}
_ASSESSMENT_WORDS = {"quiz", "test", "exam", "midterm", "final", "essay", "project", "lab", "homework", "bonus"}
_TOTAL_WORDS = {"total", "subtotal", "sum", "average", "avg", "mean", "overall", "percent", "percentage", "current"}
_TOTAL_NAME = re.compile(
    r"(final |raw |test )?(score|grade|marks?|points|result|rating|rank|correct|passed)( \d+)*"
    r"|.* (grade|subtotal) (numerator|denominator)"
)
_COVARIATE_NAME = re.compile(
    r"(is|has|was) .*|(\w+ )?(age|sex|gender|female|male|year|grade|class|section|group|cohort|school|semester|term|"
    r"repeating|repeater|retake|treatment|treated|attempt|duration|seconds|minutes|weight|income|zip|gpa)( \d+)?"
)
_IDENTIFIER_NAME = re.compile(r"(\w+ )?(id|e ?mail|email address|username|login)( \w+)?|rownames|column ?0|row|index")


class WideSheet(NamedTuple):
    """The structure of a wide table.

    Attributes:
        label_column: The column that names each row, or None if rows are numbered by position.
        is_label_unique: Whether no two rows have the same label.
        is_numbered: Whether the names of `question_columns` show them to be questions, as `q1` and `q2` do.
        max_points: The maximum of each question for which the sheet states one.
        summary_rows: The label of each row that is not a person, by its one-based position.
        answers: The correct response to each question, if the cells are responses rather than marks.
    """

    label_column: str | None
    is_label_unique: bool
    question_columns: list[str]
    is_numbered: bool
    max_points: Mapping[str, float]
    summary_rows: Mapping[int, str | None]
    answers: Mapping[str, str]

    def _build_mark(self, name: str) -> SqlExpr:
        """Build SQL for the column `name`, as 1 or 0 if it has a correct response."""
        if name not in self.answers:
            return build.column(name)
        sql = "CAST(lower(nullif(CAST($cell AS VARCHAR), '-')) = $answer AS INTEGER)"
        return build.template(sql, cell=build.column(name), answer=build.literal(self.answers[name]))

    def build_unpivot(self, profile: TableProfile, source: SqlExpr, aliases: Sequence[str]) -> SqlExpr:
        """Select a row for each cell of `source`. `aliases` names the row's label, the question, the cell and its
        maximum.
        """
        label_alias, question_alias, cell_alias, maximum_alias = aliases
        columns = [profile.columns[name] for name in self.question_columns]
        has_one_type = all(column.is_number for column in columns) or len({column.sql_type for column in columns}) == 1
        has_one_type = self.answers.keys() >= set(self.question_columns) if self.answers else has_one_type
        cells = map(self._build_mark, self.question_columns)
        lists = {
            question_alias: map(build.literal, self.question_columns),
            cell_alias: cells if has_one_type else (build.cast(cell, "VARCHAR") for cell in cells),
        }
        if self.max_points:
            maxima = (self.max_points.get(name) for name in self.question_columns)
            lists[maximum_alias] = (build.template("NULL" if value is None else f"{value:g}") for value in maxima)
        unnested = {alias: build.call("unnest", build.array(items)) for alias, items in lists.items()}
        if self.label_column is None:
            source = build.select({label_alias: build.template("row_number() OVER ()")}, source, star=True)
            label, excluded_labels = build.column(label_alias), list(map(build.literal, self.summary_rows))
        else:
            label = build.column(self.label_column)
            excluded_labels = [build.literal(text) for text in self.summary_rows.values() if text is not None]
        is_person = build.not_(exp.In(this=label, expressions=excluded_labels)) if excluded_labels else None
        return build.select(unnested, source, star=True, where=is_person)


def find_wide_sheet(
    database: Database,
    profile: TableProfile,
    row_role: ColumnRole,
    cell_role: ColumnRole,
    question_columns: Sequence[str] = (),
) -> WideSheet | None:
    """Return the structure of the table if it can be read as wide. `question_columns` is the user's choice, if any."""
    positions, cells = _fetch_sample(database, profile)
    summary_indices, max_points = _find_labelled_summary_rows(cells, len(positions))
    if (key_index := _find_answer_key(cells, len(positions))) is not None:
        summary_indices.add(key_index)
    person_indices = [index for index in range(len(positions)) if index not in summary_indices]
    if len(positions) == profile.row_count and _is_closing_summary(cells, person_indices):
        summary_indices.add(person_indices.pop())
    person_cells = {name: [texts[index] for index in person_indices] for name, texts in cells.items()}
    for name in cells:
        if match := _HEADER_MAXIMUM.search(name):
            max_points.setdefault(name, parse_number(match[match.lastindex or 0]) or 1.0)
        if len(maxima := set(_get_numbers(person_cells.get(name + _MAXIMUM_SUFFIX, [])))) == 1:
            max_points.setdefault(name, maxima.pop() or 1.0)
    label_candidates = {name: texts for name, texts in person_cells.items() if name not in question_columns}
    label_column = _choose_label_column(profile, label_candidates, row_role)
    answers = {
        name: text.lower()
        for name, texts in cells.items()
        if key_index is not None and (text := texts[key_index]) and name != label_column
        if not is_blank(text) and not _ANSWER_KEY_LABEL.fullmatch(text)
    }
    question_columns = question_columns or [
        name for name in answers if not _is_total_name(name) and not _is_descriptive_name(name)
    ]
    is_numbered = bool(question_columns)
    if not question_columns:
        if any(texts[index] == _READ_ONLY_MARKER for texts in cells.values() for index in summary_indices):
            question_columns = [name for name in max_points if _get_cell_type(_get_known_texts(person_cells[name]))]
            is_numbered = True
        else:
            candidates = {
                name: texts
                for name, texts in person_cells.items()
                if name != label_column and not name.endswith(_MAXIMUM_SUFFIX)
            }
            question_columns, is_numbered = _choose_question_columns(candidates, max_points, cell_role)
        if len(question_columns) < _MIN_QUESTIONS:
            return None
    return WideSheet(
        label_column,
        label_column is None or _is_unique(person_cells[label_column]),
        list(question_columns),
        is_numbered,
        {name: max_points[name] for name in question_columns if name in max_points},
        {positions[index]: cells[label_column][index] if label_column else None for index in sorted(summary_indices)},
        answers,
    )


def _fetch_sample(database: Database, profile: TableProfile) -> tuple[list[int], dict[str, list[str | None]]]:
    """Return the positions of the first and last rows, and the texts of each unambiguous column on those rows."""
    names = [name for name, column in profile.columns.items() if not column.ambiguity_error]
    texts = {str(index): build.cast(build.column(name), "VARCHAR") for index, name in enumerate(names)}
    query = build.template(
        "SELECT * FROM $rows WHERE n <= $head OR n > $tail ORDER BY n",
        rows=build.select({"n": build.template("row_number() OVER ()"), **texts}, profile.table.relation),
        head=build.literal(_HEAD_ROWS),
        tail=build.literal(profile.row_count - _EDGE_ROWS),
    )
    positions, *columns = map(list, zip(*database.fetch_rows(query), strict=True))
    return positions, dict(zip(names, columns, strict=True))


def _normalize_name(name: str) -> str:
    return " ".join(split_words(_HEADER_METADATA.sub("", name)))


def _get_known_texts(texts: Sequence[str | None]) -> list[str]:
    return [text for text in texts if text is not None and not is_blank(text)]


def _get_numbers(texts: Sequence[str | None]) -> list[float]:
    return [number for text in texts if (number := parse_number(text or "")) is not None]


def _is_unique(texts: Sequence[str | None]) -> bool:
    """Return whether nearly every row has a text, and no text is repeated."""
    known_texts = _get_known_texts(texts)
    return len(set(known_texts)) == len(known_texts) >= 0.75 * len(texts)


def _find_labelled_summary_rows(
    cells: Mapping[str, list[str | None]], row_count: int
) -> tuple[set[int], dict[str, float]]:
    """Return the indices of the rows near either end with a label such as "Average", and the numbers in a row
    labelled "Points Possible". A first row that is above that one and has no number is not a person either.
    """
    indices, max_points = set(), dict[str, float]()
    for index in {*range(row_count)[:_EDGE_ROWS], *range(row_count)[-_EDGE_ROWS:]}:
        # Only the row's first text can be its label: a later "Average" may be a rating.
        label_texts = next((texts for texts in cells.values() if _get_known_texts([texts[index]])), [])
        if not label_texts or label_texts.count(label_texts[index]) > 1:
            continue
        label = _normalize_name(label_texts[index] or "")
        if _MAXIMA_LABEL.fullmatch(label):
            max_points = {name: value for name, texts in cells.items() if (value := parse_number(texts[index] or ""))}
            if index == 1 and not any(_get_numbers(texts[:1]) for texts in cells.values()):
                indices.add(0)
        if _MAXIMA_LABEL.fullmatch(label) or _SUMMARY_LABEL.fullmatch(label):
            indices.add(index)
    return indices, max_points


def _find_answer_key(cells: Mapping[str, list[str | None]], row_count: int) -> int | None:
    """Return the index of the first or last row if it is labelled as the correct responses."""
    for index in (0, row_count - 1):
        if _ANSWER_KEY_LABEL.fullmatch(next(filter(None, (texts[index] for texts in cells.values())), "")):
            return index
    return None


def _is_closing_summary(cells: Mapping[str, list[str | None]], indices: Sequence[int]) -> bool:
    """Return whether the last of the rows `indices` holds the means or the sums of the others, whatever its label."""
    mean_count = sum_count = column_count = new_value_count = 0
    for texts in cells.values() if len(indices) > 3 else ():
        last_text, numbers = texts[indices[-1]] or "", _get_numbers([texts[index] for index in indices[:-1]])
        if (value := parse_number(last_text)) is None or not numbers:
            continue
        rounding_error = 0.501 * 10.0 ** -max(len(last_text.replace(",", ".").partition(".")[2].rstrip("0%")), 1)
        column_count += 1
        mean_count += abs(value - statistics.fmean(numbers)) <= rounding_error
        sum_count += abs(value - sum(numbers)) <= rounding_error
        new_value_count += value not in numbers
    return min(max(mean_count, sum_count), 2 * new_value_count) >= max(_MIN_QUESTIONS, 0.75 * column_count)


def _choose_label_column(
    profile: TableProfile, cells: Mapping[str, list[str | None]], row_role: ColumnRole
) -> str | None:
    """Return the column that names the rows: a unique one if there is any, preferring the role's name to `id`."""

    def score_column(name: str) -> int:
        if row_role.score_name(name) == EXACT_NAME_MATCH:
            return 4
        if is_key_name(name) or _IDENTIFIER_NAME.fullmatch(_normalize_name(name)):
            return 3
        texts = _get_known_texts(cells[name])
        is_free_text = profile.columns[name].is_text and _get_cell_type(texts) is None
        return is_free_text + (is_free_text and row_role.score_name(name) > NO_NAME_MATCH)

    scores = {name: score_column(name) for name in cells if profile.columns[name].has_key_type}
    unique_names = [name for name, score in scores.items() if score and _is_unique(cells[name])]
    names = unique_names or [name for name, score in scores.items() if score == 4]
    return max(names, key=scores.__getitem__, default=None)


def _get_cell_type(texts: Sequence[str]) -> str | None:
    """Return "number" or "word" if `texts` can be the marks of one question, and otherwise None."""
    if len(_get_numbers(texts)) >= (1 - _MAX_NON_NUMERIC_FRACTION) * len(texts):
        return "number"
    return "word" if convert_marks(build.literal(None), set(texts), prefer_scale=False) else None


def _choose_question_columns(
    cells: Mapping[str, list[str | None]], max_points: Mapping[str, float], cell_role: ColumnRole
) -> tuple[list[str], bool]:
    """Return the columns that are questions, and whether their names or stated maxima show that."""
    known_texts = {name: _get_known_texts(texts) for name, texts in cells.items()}
    cell_types = {name: cell_type for name, texts in known_texts.items() if (cell_type := _get_cell_type(texts))}
    prefixes = {name: _normalize_name(match[1]) for name in cell_types if (match := _NUMBERED_NAME.match(name))}
    prefix_counts = Counter(prefixes.values())
    numbered_names = [
        name
        for name, prefix in prefixes.items()
        if prefix_counts[prefix] > 1 and not _COVARIATE_NAME.fullmatch(_normalize_name(name))
    ]
    total_names = {name for name in cell_types if _is_total_name(name)}
    # A word such as "total" means nothing if it is in the name of every numbered column.
    if total_names >= set(numbered_names):
        total_names -= set(numbered_names)
    candidates = [
        name
        for name in cell_types
        if name not in total_names and (name in numbered_names or not _is_descriptive_name(name))
    ]
    has_question_prefix = sum(prefixes[name] in _QUESTION_PREFIXES for name in numbered_names) >= _MIN_QUESTIONS
    if has_question_prefix or len(numbered_names) > 2 / 3 * len(candidates) or len(max_points) >= _MIN_QUESTIONS:
        return [
            name
            for name in candidates
            if name in numbered_names or name in max_points or _ASSESSMENT_WORDS.intersection(split_words(name))
        ], True
    candidates = [name for name in candidates if known_texts[name]]
    if not candidates:
        return [], False
    common_type = statistics.mode(cell_types[name] for name in candidates)
    names = [name for name in candidates if cell_types[name] == common_type]
    if common_type == "number":
        maxima = {name: max(map(abs, _get_numbers(known_texts[name]))) for name in names}
        typical_maximum = statistics.median_low(maxima.values())
        # Questions may have fewer points than the rest, but all ratings share one scale.
        minimum = typical_maximum / _MAX_SCALE_RATIO if cell_role.holds == "scale" else 0
        names = [name for name in names if minimum <= maxima[name] <= _MAX_SCALE_RATIO * typical_maximum]
    return (names if len(names) >= 2 / 3 * len(candidates) else []), False


def _is_total_name(name: str) -> bool:
    words = _normalize_name(name).split()
    is_short_total = len(words) <= 4 and bool(_TOTAL_WORDS.intersection(words))
    return is_short_total or bool(_TOTAL_NAME.fullmatch(" ".join(words)))


def _is_descriptive_name(name: str) -> bool:
    """Return whether `name` is that of an identifier or of a usual covariate."""
    text = _normalize_name(name)
    return not name.endswith("?") and bool(
        is_key_name(name) or _IDENTIFIER_NAME.fullmatch(text) or _COVARIATE_NAME.fullmatch(text)
    )
