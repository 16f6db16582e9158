"""What the name of a column suggests about keys: whether it identifies rows, and of which table."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from prmdb.scaffold.name_heuristics import (
    KEY_SUFFIXES,
    NUMBER_SUFFIXES,
    get_singular_forms,
    get_stem_words,
    is_key_name,
    make_word_set,
    split_words,
)
from prmdb.scaffold.profiles import TableProfile

_MAX_COLUMN_PREFIX_LENGTH = 3
_MIN_ABBREVIATION_LENGTH = 3
_MIN_PARTITION_OVERLAP = 0.75
ROW_LABEL_NAMES = make_word_set("rownames column0 unnamed0 row index")
_GENERIC_COLUMN_NAMES = ROW_LABEL_NAMES | {"name", "title", "label", "type", "description"}
_GENERIC_TABLE_WORDS = make_word_set("tbl tb t dim fact df raw stg info data dataset master table list lookup")
# Words that tell two references to one table apart, as in `account_to`.
_QUALIFIER_WORDS = make_word_set("from to via a b home away winner loser old new ref")
# Words that end like a key suffix.
_ORDINARY_WORDS = tuple(
    make_word_set(
        "paid valid grid humid solid acid lipid liquid fluid hybrid covid void rapid android steroid thyroid opioid "
        "morbid rigid medicaid hockey turkey whiskey platinum"
    )
)
_MEASUREMENT_WORDS = make_word_set(
    "age amount amt avg balance cnt cost count day days distance duration freq frequency goals grade height hour "
    "hours length level max mean min minute minutes month months n num of pct percent points position price qty "
    "quantity rank rate rating score seconds size stars stock sum time total units value votes week weeks weight "
    "width year years"
)
_HIERARCHY_ROLES = make_word_set("parent mother father sire dam spouse predecessor successor replyto inreplyto")
_SEQUENCE_ROLES = make_word_set("previous prev next")
_COLLEAGUE_ROLES = make_word_set("manager mgr boss supervisor reportsto mentor referrer referredby")
# Each pair has the names of some roles, and those of the entities that usually have such a role.
_ROLE_ENTITIES = tuple(
    (make_word_set(roles), make_word_set(entities))
    for roles, entities in (
        (
            "rep representative manager mgr boss supervisor reportsto salesperson salesman clerk cashier assignee "
            "assignedto approver technician",
            "employee emp staff worker",
        ),
        (
            "author owner creator editor reviewer sender recipient receiver follower followee friend by assignee",
            "user person member employee",
        ),
        ("buyer seller client payer", "customer user member"),
        ("home away visitor winner loser opponent", "team club player"),
        ("origin dest destination source target from to", "airport station stop port city location node account"),
    )
)


class NameMatch(IntEnum):
    """How strongly the name of a column suggests a reference to a table."""

    NONE = 0
    SELF_ROLE = 1  # `mentor_id`, for the column's own table
    HINT = 2  # `cust_id` for `customer`, or `manager_id` for `employee`
    QUALIFIED = 3  # `home_team_id` for `team`, or `parent_id` for the column's own table
    KEY = 4  # the name of the table's key
    ENTITY = 5  # `team_id`, `id_team`, `TeamNo` or `team` for `teams`


class ColumnName(NamedTuple):
    """The parts of a column's name, in lowercase.

    Attributes:
        text: Its words without separators, and without a prefix that all columns of the table have.
        stem_words: Those words without a key affix such as `id`.
        role_words: `stem_words` without trailing qualifiers and digits, as `team` is of `teamIDwinner` or `team_2`.
        is_key_like: Whether it has a key affix.
        is_number_like: Whether that affix is one such as `number`, which a position in a sequence has too.
        lacks_separators: Whether that affix has no separator, so that other words may have none, as in `owneruserid`.
    """

    text: str
    stem_words: tuple[str, ...]
    role_words: tuple[str, ...]
    is_key_like: bool
    is_number_like: bool
    lacks_separators: bool

    @property
    def stem(self) -> str:
        return "".join(self.stem_words)

    @property
    def is_generic(self) -> bool:
        """Whether unrelated tables commonly have a column of this name."""
        return not self.stem_words or self.text in _GENERIC_COLUMN_NAMES

    @property
    def is_measurement(self) -> bool:
        return (self.is_number_like or not self.is_key_like) and not _MEASUREMENT_WORDS.isdisjoint(self.stem_words)

    @property
    def is_self_role(self) -> bool:
        """Whether the name is typical of a reference to another row of the same table, even without a key affix."""
        return self.stem in _HIERARCHY_ROLES | _COLLEAGUE_ROLES


class TableNames:
    """The parsed names of a table and of its columns.

    Attributes:
        exact_entities: The possible singular forms of the table's name.
        entities: Those, and the ones of its name without generic words such as `tbl`.
    """

    def __init__(self, profile: TableProfile) -> None:
        all_words = split_words(profile.name.split(".")[-1])
        words = [word for word in all_words if word not in _GENERIC_TABLE_WORDS] or all_words
        self.exact_entities = get_singular_forms("".join(all_words))
        self.entities = self.exact_entities | get_singular_forms("".join(words))
        self.last_words = get_singular_forms("".join(words[-1:]))
        prefix_length = int(_has_column_prefix(profile))
        self.columns = {name: _parse_column_name(split_words(name)[prefix_length:]) for name in profile.columns}

    def is_entity_name(self, name: ColumnName) -> bool:
        """Return whether `name` is that of this table's entity, with or without a key affix."""
        return name.text in self.entities or not self.entities.isdisjoint(_get_stem_forms(name))

    def is_partition_of(self, other: TableNames) -> bool:
        """Return whether the tables have nearly the same columns, as two years of one data set do."""
        names, other_names = ({name.text for name in table.columns.values()} for table in (self, other))
        shared_count = sum(not name.is_key_like and name.text in other_names for name in self.columns.values())
        return shared_count > 1 and len(names & other_names) >= _MIN_PARTITION_OVERLAP * len(names | other_names)


def match_reference_name(name: ColumnName, target: TableNames, key: str, is_self: bool) -> NameMatch:
    """Return how strongly `name` suggests a reference to the column `key` of `target`, which may be its own table."""
    key_name = target.columns[key]
    if target.is_entity_name(name) or (name.text.removesuffix(key_name.text) in target.entities):
        return NameMatch.NONE if is_self else NameMatch.ENTITY
    if is_same_name(name, key_name) and not key_name.is_generic:
        return NameMatch.NONE if is_self else NameMatch.KEY
    suffixes = _get_role_suffixes(name)
    if suffixes & target.entities or (key_name.is_key_like and key_name.stem in suffixes):
        return NameMatch.QUALIFIED
    if name.lacks_separators and any(
        len(entity) > _MIN_ABBREVIATION_LENGTH and name.stem.endswith(entity) for entity in target.entities
    ):
        return NameMatch.QUALIFIED
    if is_self and name.stem in _HIERARCHY_ROLES | _SEQUENCE_ROLES:
        return NameMatch.QUALIFIED
    has_role = any(
        (suffixes & roles or name.stem in roles) and target.last_words & entities for roles, entities in _ROLE_ENTITIES
    )
    if has_role or (not is_self and (_is_abbreviation(name, target) or name.text == key_name.text)):
        return NameMatch.HINT
    return NameMatch.SELF_ROLE if is_self and name.stem in _COLLEAGUE_ROLES else NameMatch.NONE


def is_same_name(first: ColumnName, second: ColumnName) -> bool:
    """Return whether the names are equal, or differ only in their key affix, as `id_team` and `TeamID` do."""
    are_alike = first.is_key_like and second.is_key_like and first.is_number_like == second.is_number_like
    return first.text == second.text or (are_alike and first.stem == second.stem != "")


def is_qualified_name(name: ColumnName, base_name: ColumnName) -> bool:
    """Return whether `name` is `base_name` with a qualifier or another affix, as `home_team` is of `team_id`."""
    return base_name.stem in _get_role_suffixes(name)


def is_identifier_name(column_name: str) -> bool:
    """Return whether `column_name` has a key affix, with a separator or without one."""
    return _parse_column_name(split_words(column_name)).is_key_like


def _split_key_suffix(word: str) -> tuple[str, ...]:
    """Split off a key suffix that has no separator, as in `userid`."""
    suffix = next((suffix for suffix in ("id", "key", "code", "num") if word.endswith(suffix)), None)
    if not suffix or len(word) < len(suffix) + _MIN_ABBREVIATION_LENGTH or word.endswith(_ORDINARY_WORDS):
        return (word,)
    return word.removesuffix(suffix), suffix


def _has_column_prefix(profile: TableProfile) -> bool:
    """Return whether all columns start with the same short word, as in `c_name`."""
    column_words = [split_words(name) for name in profile.columns]
    if len(column_words) < 3 or any(len(words) < 2 for words in column_words):
        return False
    prefix, *others = {words[0] for words in column_words}
    return not others and len(prefix) <= _MAX_COLUMN_PREFIX_LENGTH and not is_key_name(prefix)


def _parse_column_name(words: tuple[str, ...]) -> ColumnName:
    text = "".join(words)
    # `split_words` takes the last capital of `teamIDwinner` for the start of a word.
    words = tuple(f" {' '.join(words)}".replace(" i d", " id ").split())
    last_words = _split_key_suffix(words[-1]) if words else ()
    words = (*words[:-1], *last_words)
    stem_words = get_stem_words("_".join(words))
    role_words = stem_words
    while len(role_words) > 1 and (role_words[-1] in {*_QUALIFIER_WORDS, *KEY_SUFFIXES} or role_words[-1].isdigit()):
        role_words = role_words[:-1]
    is_key_like = stem_words != words or "id" in words
    return ColumnName(
        text, stem_words, role_words, is_key_like, is_key_like and words[-1] in NUMBER_SUFFIXES, len(last_words) > 1
    )


@lru_cache(maxsize=4096)
def _get_stem_forms(name: ColumnName) -> frozenset[str]:
    """Return the entities of which `name` may be the key."""
    stems = {name.stem, name.text.removeprefix("id"), *map(name.text.removesuffix, KEY_SUFFIXES)} - {name.text}
    return frozenset(form for stem in stems for form in get_singular_forms(stem))


@lru_cache(maxsize=4096)
def _get_role_suffixes(name: ColumnName) -> frozenset[str]:
    """Return each run of final words of `name`, without separators."""
    suffixes = {"".join(name.role_words[index:]) for index in range(len(name.role_words))}
    return frozenset(suffixes | {suffix.removesuffix("id") for suffix in suffixes}) - {""}


def _is_abbreviation(name: ColumnName, target: TableNames) -> bool:
    """Return whether the last word of `name` is, or abbreviates, the last word of the name of `target`."""
    word = "".join(name.role_words[-1:])
    if len(word) < _MIN_ABBREVIATION_LENGTH:
        return False
    return any(
        entity.startswith(word) or (name.is_key_like and _is_contraction(word, entity)) for entity in target.last_words
    )


def _is_contraction(word: str, entity: str) -> bool:
    """Return whether `word` has the first and last letters of `entity`, and some others in order, as `dept` does."""
    letters = iter(entity)
    return (word[0], word[-1]) == (entity[0], entity[-1]) and all(letter in letters for letter in word)
