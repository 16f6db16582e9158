"""Families of open-world model structures.

Each public function populates an `OpenWorldBuilder`, which chooses the CPDs. Its name is its key in `FAMILIES` and part
of the random seed.
"""

from oracle.expressions import AttributeRead, Constant, Path, apply_operator
from oracle.open_world.fills import AmongFill, ConditionalFill, GenericFill, NoneFill, PathFill
from oracle.values import make_levels

_SIZES = [(0, 1, 2), (1, 2), (1, 2, 3), (0, 2), (0, 1, 2, 3)]


def _make_chain_fill(*links):
    return PathFill(Path(links))


def _generate_row_fill(builder, class_name):
    return PathFill(Path((), class_name, (builder.rng.choice(builder.keys(class_name)),)))


def generate_count(builder, class_name, max_count=3):
    if builder.draw_bool(0.35):
        return Constant(builder.rng.randint(1, max_count))
    return builder.add_attribute(
        class_name, states=builder.rng.choice([domain for domain in _SIZES if domain[-1] <= max_count])
    )


def add_bidirectional_link(builder, source, name, to, inverse, count=None, inverse_count=None, listed=0):
    """Add a link that is declared on both classes. `listed` holds the keys by which the rows of `to` refer back."""
    fill = GenericFill() if listed else None
    builder.add_reference(to, inverse, source, listed, with_inverse=False, inverse=name, count=inverse_count, fill=fill)
    return builder.add_reference(source, name, to, with_inverse=False, inverse=inverse, count=count)


def generate_owner_keys(builder, class_name, owner, count):
    """Return the key of an `owner` row, or None, for each row of the class. No owner gets more rows than a constant
    `count`.
    """
    capacity = count.value if isinstance(count, Constant) else 2
    owner_keys, row_count = builder.keys(owner) * capacity, len(builder.keys(class_name))
    return builder.rng.sample(owner_keys + [None] * max(1, row_count - len(owner_keys)), row_count)


def strangers(builder):
    """Generic instances for NULL keys and for references without `via`."""
    builder.add_class("Office", 0, 1)
    builder.add_class("Professor", 1, 2)
    builder.add_class("Course", 2, 3)
    if builder.draw_bool(0.3):
        builder.add_subclass("Senior", "Professor", apply_operator(">=", builder.add_column("Professor", "floors"), 2))
    if visitor := builder.draw_optional("Visitor"):
        # With a column set, a new visitor could be a senior too, and both override the same rules.
        builder.add_subclass(visitor, "Professor", newable="Senior" not in builder.case.classes)
    builder.add_reference("Professor", "room", "Office", builder.draw_optional(0.5), fill=GenericFill())
    builder.add_reference("Course", "teacher", "Professor", 0.5, fill=GenericFill(visitor), inverse="courses")
    builder.add_reference("Course", "marker", "Professor")
    builder.settable |= {"room", "teacher", "marker"}
    builder.add_attribute("Office")
    builder.add_attribute("Professor", "room")
    if visitor and builder.draw_bool(0.5):
        builder.add_attribute(visitor)
    builder.add_attribute("Course", "teacher")
    builder.add_attribute("Professor", builder.draw_optional("courses"))
    builder.add_attribute("Course", builder.rng.choice(["teacher", "marker"]))


def same_as(builder):
    builder.add_class("Place", 1, 2)
    builder.add_class("Unit", 1, 2)
    builder.add_class("Squad", 2, 3, newable=(is_open := builder.draw_bool(0.6)))
    builder.add_reference(
        "Unit", "base", "Place", 0.5, fill=GenericFill() if is_open else _generate_row_fill(builder, "Place")
    )
    builder.add_reference("Unit", "depot", "Place", builder.draw_optional(0.4), fill=_make_chain_fill("base"))
    builder.add_reference(
        "Squad", "parent", "Unit", 0.6, fill=builder.rng.choice([GenericFill(), _generate_row_fill(builder, "Unit")])
    )
    fill = builder.rng.choice(
        [_make_chain_fill("parent", "base"), _make_chain_fill("parent", "depot"), _generate_row_fill(builder, "Place")]
    )
    builder.add_reference(
        "Squad", "post", "Place", builder.draw_optional(0.3), fill=fill, inverse=None if is_open else "posted"
    )
    builder.settable |= {"base", "parent", "post"}
    builder.add_attribute("Place")
    builder.add_attribute("Unit", builder.rng.choice(["base", "depot"]))
    builder.add_attribute("Squad", "post")
    builder.add_attribute("Place", None if is_open else "posted")
    builder.add_attribute("Squad", "parent")


def nested(builder):
    """Nested objects with bound inputs and references."""
    builder.add_class("Supply", 0, 2)
    builder.add_class("Motor", newable=False)
    builder.add_class("Drive", newable=False)
    builder.add_class("Computer", 0, 2)
    if quiet := builder.draw_optional("QuietDrive", 0.4):
        builder.add_subclass(quiet, "Drive")
    builder.add_reference("Computer", "mains", "Supply", 0.6, fill=GenericFill())
    builder.add_reference("Drive", "feed", "Supply")
    builder.add_reference("Motor", "wire", "Supply")
    motor = builder.add_reference("Drive", "spindle", "Motor", bind={"wire": AttributeRead(None, Path(("feed",)))})
    drives = [
        ("Computer", builder.add_reference("Computer", "upper", "Drive", fill=quiet and GenericFill(quiet))),
        (
            "Computer",
            builder.add_reference("Computer", "lower", "Drive", count=builder.draw_optional(Constant(2), 0.25)),
        ),
    ]
    for _, drive in drives:
        if builder.draw_bool(0.7):
            drive.bind["feed"] = AttributeRead(None, Path(("mains",)))
    builder.settable.add("mains")
    builder.add_attribute("Supply")
    builder.add_attribute("Computer", builder.draw_optional("mains"))
    builder.add_input("Drive", drives, has_default=builder.draw_bool(0.3))
    builder.add_input("Motor", [("Drive", motor)])
    builder.add_attribute("Motor", builder.draw_optional("wire"))
    builder.add_attribute("Drive", "spindle")
    builder.add_attribute("Computer", builder.rng.choice(["upper", "lower"]))


def owners(builder):
    """Fillers that read their owner, which in turn reads them."""
    builder.add_class("Wheel")
    builder.add_class("Engine")
    builder.add_class("Car", 1, 2)
    builder.add_column("Car")
    is_single = builder.draw_bool(0.6)
    if is_single:
        engine = add_bidirectional_link(builder, "Car", "motor", "Engine", "vehicle")
    else:
        engine = builder.add_reference("Car", "motor", "Engine", inverse="vehicle")
    builder.add_attribute("Car")
    builder.add_attribute("Engine", builder.draw_optional("vehicle"))
    if builder.draw_bool(0.3):
        builder.add_input("Engine", [("Car", engine)], has_default=True)
    if has_wheels := builder.draw_bool(0.5):
        add_bidirectional_link(builder, "Car", "wheels", "Wheel", "chassis", Constant(2))
        builder.add_attribute("Wheel", "chassis")
    else:
        builder.newable.remove("Wheel")
        builder.add_attribute("Wheel")
    builder.add_attribute("Car", "motor")
    builder.add_attribute("Engine", "vehicle.wheels" if has_wheels and is_single else "vehicle")
    builder.add_attribute("Engine", "vehicle")


def numbers(builder):
    """A counted reference with both stored rows and generic fillers."""
    builder.add_class("Battery", 0, 2)
    builder.add_class("Launcher", 0, 3)
    builder.reads_whole_classes = False
    builder.add_attribute("Battery")
    count = generate_count(builder, "Battery")
    builder.reads_whole_classes = True
    listed = generate_owner_keys(builder, "Launcher", "Battery", count) if builder.keys("Battery") else 0
    launchers = add_bidirectional_link(builder, "Battery", "launchers", "Launcher", "unit", count, listed=listed)
    if builder.draw_bool(0.25):
        builder.add_input("Launcher", [("Battery", launchers)], has_default=True)
    builder.add_attribute("Launcher", builder.draw_optional("unit", 0.7))
    if builder.draw_bool(0.4):
        builder.add_attribute("Launcher")
    for _ in range(builder.rng.randint(1, 3)):
        builder.add_attribute("Battery", "launchers")
    if builder.draw_bool(0.4):
        builder.add_attribute("Launcher", builder.rng.choice(["unit", "unit.launchers"]))


def nested_numbers(builder):
    builder.add_class("Fleet", 0, 1)
    builder.add_class("Ship", 0, 2)
    builder.add_class("Boat", 0, 1)
    builder.reads_whole_classes = False
    builder.add_attribute("Fleet")
    for owner, name, class_name, inverse in [("Fleet", "ships", "Ship", "navy"), ("Ship", "boats", "Boat", "carrier")]:
        count = generate_count(builder, owner, max_count=2)
        listed = generate_owner_keys(builder, class_name, owner, count) if builder.keys(owner) else 0
        add_bidirectional_link(builder, owner, name, class_name, inverse, count, listed=listed)
    builder.reads_whole_classes = True
    builder.add_attribute("Boat", builder.rng.choice([None, "carrier", "carrier.navy"]))
    builder.add_attribute("Ship", "boats")
    builder.add_attribute("Fleet", builder.rng.choice(["ships", "ships.boats"]))


def neighbours(builder):
    """`next` and `previous` references, where the rows are a segment of an infinite sequence."""
    builder.add_class("Day", 0, 3)
    keys = builder.keys("Day")
    later, earlier = ([*keys[1:], None], builder.draw_optional([None, *keys[:-1]], 0.7)) if keys else (0, 0)
    builder.add_reference("Day", "next", "Day", later, with_inverse=False, inverse="previous", fill=GenericFill())
    builder.add_reference("Day", "previous", "Day", earlier, with_inverse=False, inverse="next", fill=GenericFill())
    builder.add_attribute("Day")
    for _ in range(builder.rng.randint(1, 3)):
        builder.add_attribute("Day", builder.rng.choice(["next", "previous"]))


def mutual_counts(builder):
    builder.add_class("Student", 0, 2)
    builder.add_class("Course", 0, 1)
    builder.reads_whole_classes = False
    builder.add_attribute("Student")
    counts = [generate_count(builder, class_name, max_count=2) for class_name in ("Student", "Course")]
    builder.reads_whole_classes = True
    add_bidirectional_link(builder, "Student", "courses", "Course", "students", *counts)
    builder.add_attribute("Course", builder.draw_optional("students", 0.7))
    builder.add_attribute("Student", "courses")
    if builder.draw_bool(0.4):
        builder.add_attribute("Course", "students")


def mothers(builder):
    """A generic instance whose count of fillers includes its owner, and depends on its attributes and its parts."""
    builder.add_class("Town")
    builder.add_class("Woman", 0, 1)
    builder.add_class("Child", 1, 2)
    builder.reads_whole_classes = False
    builder.add_attribute("Town")
    builder.add_reference("Woman", "home", "Town", with_inverse=False)
    builder.add_attribute("Woman", builder.draw_optional("home"))
    count = builder.add_attribute("Woman", builder.draw_optional("home", 0.3), states=(0, 1, 2))
    builder.reads_whole_classes = True
    builder.add_attribute("Child")
    optional = builder.draw_bool(0.4)
    fill = (
        ConditionalFill(((builder.generate_local_condition("Child"), NoneFill()), (None, GenericFill())))
        if optional
        else GenericFill()
    )
    stored = 0 if optional else 0.3
    builder.add_reference(
        "Child", "mother", "Woman", stored, optional, with_inverse=False, inverse="children", fill=fill
    )
    builder.add_reference("Woman", "children", "Child", with_inverse=False, inverse="mother", count=count)
    if optional:
        del builder.catalogue.links["Woman"]["children"]
    builder.add_attribute("Woman")
    builder.add_attribute("Child", "mother")
    builder.add_attribute("Child", "mother")


def races(builder):
    """Stored keys under `among`, with weights that are always uncertain."""
    builder.add_class("Runner", 2, 3, rows_only=True)
    builder.add_class("Race", 2, 3, newable=False)
    builder.add_attribute("Runner")
    builder.add_attribute("Race")
    fill = AmongFill(Path(start="Runner"), builder.generate_weight("Race", "Runner", ["uncertain", "both sides"]))
    if optional := builder.draw_bool(0.3):
        fill = ConditionalFill(
            ((builder.generate_local_condition("Race", plain=builder.draw_bool(0.5)), NoneFill()), (None, fill))
        )
    # The inverse's default name would shadow the class Race in a runner's expressions.
    builder.add_reference("Race", "winner", "Runner", 0.7, optional, fill=fill, unused_inverse="wins")
    builder.add_attribute("Race", "winner")
    builder.add_attribute("Runner")


def among(builder):
    """Reference uncertainty. Where its inverse is read or it is `distinct`, only rows have the reference."""
    distinct, inverse, is_chained = (
        builder.draw_bool(0.35),
        builder.draw_optional("courses", 0.6),
        builder.draw_bool(0.4),
    )
    builder.add_class("Professor", 3 if distinct or is_chained else 2, 3, rows_only=True)
    builder.add_class("Course", 2, 3, newable=not (distinct or inverse))
    builder.add_attribute("Professor")
    builder.add_attribute("Course")
    over, stored = Path(start="Professor"), builder.draw_optional(0.3, 0.7)
    if is_chained:
        builder.add_class("School", 2, 2, rows_only=True)
        schools = builder.keys("School")
        builder.add_reference("Professor", "employer", "School", [*schools, schools[0]], inverse="staff")
        fill = builder.rng.choice([_generate_row_fill(builder, "School"), AmongFill(Path(start="School"))])
        builder.add_reference("Course", "host", "School", 0.7, fill=fill)
        over, stored = Path(("host", "staff")), None
    fill = AmongFill(over, builder.generate_weight("Course", "Professor"), distinct)
    builder.add_reference("Course", "teacher", "Professor", stored, fill=fill, inverse=inverse)
    builder.settable.add("teacher")
    builder.add_attribute("Course", "teacher")
    builder.add_attribute("Professor", inverse)
    if not (distinct or inverse):
        builder.add_class("Student", 1, 2)
        builder.add_reference("Student", "favourite", "Course", 0.4, fill=GenericFill())
        builder.add_attribute("Student", "favourite.teacher")


def fill_cases(builder):
    inverse = builder.draw_optional("visitors", 0.4)
    builder.add_class("Place", 1, 2)
    builder.add_class("Unit", 1, 3, newable=not inverse)
    builder.add_subclass("Mountain", "Place")
    builder.add_attribute("Place")
    builder.add_attribute("Unit")
    builder.add_reference("Unit", "base", "Place", 1 if inverse else 0.7, fill=None if inverse else GenericFill())
    fills = [
        GenericFill(),
        GenericFill("Mountain"),
        _make_chain_fill("base"),
        _generate_row_fill(builder, "Place"),
        NoneFill(),
    ]
    *fills, last = builder.rng.sample([*fills, AmongFill(Path(start="Place"))], builder.rng.randint(2, 3))
    tests = [
        builder.make_expression_generator("Unit", "base").generate_condition(0).expression
        if builder.draw_bool(0.2)
        else builder.generate_local_condition("Unit", plain=builder.draw_bool(0.35))
        for _ in fills
    ]
    cases, optional = ConditionalFill((*zip(tests, fills, strict=True), (None, last))), NoneFill() in [*fills, last]
    builder.add_reference("Unit", "site", "Place", builder.draw_optional(0.3), optional, fill=cases, inverse=inverse)
    builder.settable |= {"base", "site"}
    builder.add_attribute("Unit", "site")
    builder.add_attribute("Place", inverse)
    builder.add_attribute("Unit", builder.draw_optional("site"))


def types(builder):
    """Subclasses that an uncertain attribute chooses, with what they override and add."""
    builder.add_class("Room", 0, 2)
    builder.add_class("Course", 1, 2)
    builder.add_subclass("Hall", "Room")
    builder.add_attribute("Room")
    builder.add_reference("Course", "venue", "Room", builder.draw_optional(0.5), fill=GenericFill())
    # An unquoted state in a query would resolve to a class with the same name.
    states = make_levels("statistics", "design", "law")
    subject = builder.add_attribute("Course", builder.draw_optional("venue", 0.3), states)
    siblings = ["Math", "Art"][: builder.rng.randint(1, 2)]
    for name, state in zip(siblings, states, strict=False):
        builder.add_subclass(name, "Course", apply_operator("=", subject, state))
    if builder.draw_bool(0.4):
        builder.add_reference("Course", "exam", "Room")
        builder.add_reference("Math", "exam", "Hall")
    if lab := builder.draw_optional("lab"):
        builder.add_reference("Math", lab, "Room")
    builder.add_attribute("Course", "exam" if "exam" in builder.catalogue.uncertain else None)
    added = builder.add_attribute_versions(siblings[: builder.rng.randint(1, 2)] if not lab else ["Math"], lab)
    if builder.draw_bool(0.3):
        first_state = builder.catalogue.attributes["Course"][added.name].samples[0]
        builder.add_subclass("Advanced", "Math", apply_operator("=", added, first_state))
    builder.add_attribute("Course")
    if builder.draw_bool(0.5):
        builder.add_class("Student", 1, 2)
        builder.add_reference("Student", "favourite", "Course", 0.5, fill=GenericFill(), inverse="fans")
        builder.add_attribute("Student", "favourite")


def newcomers(builder):
    """A closed world, but for the instances that the question adds to it."""
    builder.new_instance_probability = 1
    builder.add_class("Student", 1, 2)
    builder.add_class("Course", 1, 2)
    builder.add_class("Seat", 1, 3)
    builder.newable += ["Seat"] * 3
    column = builder.add_column("Seat", "floors")
    if builder.draw_bool(0.4):
        builder.add_subclass("Balcony", "Seat", apply_operator(">=", column, 2))
    builder.add_reference("Seat", "holder", "Student", 1, inverse="seats")
    optional = builder.draw_bool(0.3)
    builder.add_reference(
        "Seat", "lecture", "Course", 1, optional, inverse="audience", fill=NoneFill() if optional else None
    )
    builder.settable |= {"holder", "lecture"}
    builder.add_attribute("Student")
    builder.add_attribute("Course")
    builder.add_attribute("Seat", "holder")
    builder.add_attribute("Seat", "lecture")
    builder.add_attribute(*builder.rng.choice([("Student", "seats"), ("Course", "audience")]))


FAMILIES = {
    family.__name__: family
    for family in (
        strangers,
        same_as,
        nested,
        owners,
        numbers,
        nested_numbers,
        neighbours,
        mutual_counts,
        mothers,
        races,
        among,
        fill_cases,
        types,
        newcomers,
    )
}
