"""Reader for XMLBIF 0.3."""

import math
import re

from prmdb.errors import ModelError, RefusedError
from prmdb.exchange.network import FlatNetwork
from prmdb.exchange.network_builder import NetworkBuilder, parse_probabilities
from prmdb.exchange.xml_documents import XmlDocument, get_text, get_texts

# JavaBayes stores evidence in this property.
_OBSERVED_PROPERTY = re.compile(r"observed[\s=]+(.*)", re.DOTALL)


def read_xmlbif(document: XmlDocument) -> FlatNetwork:
    """Convert `document`, whose root is BIF. In a table, the child varies fastest, and then the last GIVEN."""
    builder = NetworkBuilder(document.file_name, "DEFINITION")
    if document.root.find(".//probability") is not None:
        problem = "it has the PROBABILITY elements of XMLBIF 0.2, whose tables are in another order"
        raise ModelError(document.file_name, problem, "save it as XMLBIF 0.3")
    for element in document.root.iter("variable"):
        name, location = get_text(element, "name"), document.get_location(element)
        if (kind := element.get("type", "nature").lower()) not in ("nature", "chance", "discrete"):
            raise RefusedError(
                location, f"{name} is a {kind} node, which is not supported", "make it a nature node, or remove it"
            )
        builder.add_variable(name, get_texts(element, "outcome"), location)
        for observed in filter(None, map(_OBSERVED_PROPERTY.fullmatch, get_texts(element, "property"))):
            builder.add_observation(name, observed[1], location)
    for element in document.root.iter("definition"):
        location = document.get_location(element)
        scope, shape = builder.reserve_cpt(get_text(element, "for"), get_texts(element, "given"), location)
        table = parse_probabilities(get_text(element, "table"), math.prod(shape), location)
        builder.set_cpt(scope, table.reshape(shape), location)
    return builder.build_network()
