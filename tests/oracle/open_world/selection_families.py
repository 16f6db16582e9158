"""Families of models in which generic instances are the candidates of an `among`, or choose distinct candidates."""

from oracle.expressions import Path
from oracle.open_world.families import add_bidirectional_link, generate_count, generate_owner_keys
from oracle.open_world.fills import AmongFill, GenericFill


def counted_candidates(builder):
    """A winner among the listed and the generic runners of a race, whose number may be uncertain or 0."""
    builder.add_class("Race", 0, 2)
    builder.add_class("Runner", 0, 2, newable=False)
    builder.reads_whole_classes = False
    builder.add_attribute("Race")
    count = generate_count(builder, "Race")
    builder.reads_whole_classes = True
    listed = generate_owner_keys(builder, "Runner", "Race", count) if builder.keys("Race") else 0
    add_bidirectional_link(builder, "Race", "runners", "Runner", "event", count, listed=listed)
    builder.add_attribute("Runner", builder.draw_optional("event"))
    styles = ["equal", "uncertain", "uncertain", "both sides"]
    fill = AmongFill(Path(("runners",)), builder.generate_weight("Race", "Runner", styles))
    builder.add_reference("Race", "winner", "Runner", optional=True, fill=fill, unused_inverse="wins")
    builder.add_attribute("Race", "winner")
    if builder.draw_bool(0.5):
        builder.add_attribute("Race", "runners")


def distinct_fillers(builder):
    """Cards that are dealt without replacement to the rows, the counted fillers and the single fillers of `Draw`."""
    builder.add_class("Card", 4, 4, rows_only=True)
    builder.add_class("Hand", 0, 1)
    builder.add_class("Draw", 0, 1)
    builder.add_attribute("Card")
    builder.reads_whole_classes = False
    builder.add_attribute("Draw")
    count = generate_count(builder, "Hand", max_count=2)
    builder.add_attribute("Hand")
    builder.reads_whole_classes = True
    styles = ["equal", "plain", "plain", "uncertain"]
    fill = AmongFill(Path(start="Card"), builder.generate_weight("Draw", "Card", styles), distinct=True)
    builder.add_reference("Draw", "pick", "Card", 0.5, fill=fill, unused_inverse="picks")
    builder.add_attribute("Draw", "pick")
    builder.add_reference("Hand", "draws", "Draw", count=count)
    if builder.draw_bool(0.3):
        builder.add_reference("Hand", "spare", "Draw", fill=GenericFill())
    builder.add_attribute("Hand", "draws")


SELECTION_FAMILIES = {family.__name__: family for family in (counted_candidates, distinct_fillers)}
