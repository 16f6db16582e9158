"""Parses an XML file with line numbers. Entities are rejected, and no external resource is read."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from prmdb.errors import ModelError
from prmdb.exchange import limits
from prmdb.exchange.text import read_text


class XmlDocument(NamedTuple):
    """A tree whose tags and attribute names are in lower case, without namespaces."""

    file_name: str
    root: Element
    line_numbers: dict[Element, int]

    def get_location(self, element: Element) -> str:
        return f"{self.file_name}:{self.line_numbers[element]}"


def read_xml(path: Path, encoding: str | None) -> XmlDocument:
    line_numbers: dict[Element, int] = {}

    def create_element(tag: str, attributes: dict[str, str]) -> Element:
        element = Element(
            re.sub(r"^\{.*\}", "", tag).lower(), {name.lower(): text for name, text in attributes.items()}
        )
        line_numbers[element] = parser.parser.CurrentLineNumber
        return element

    parser = DefusedXMLParser(target=TreeBuilder(create_element))
    try:
        # Some writers put white space before the declaration, which the decoded text does not need.
        parser.feed(
            re.sub(r"\A(\s+)<\?xml .*?\?>", r"\1", read_text(path, limits.MAX_NETWORK_BYTES, encoding=encoding))
        )
        return XmlDocument(path.name, parser.close(), line_numbers)
    except ParseError as error:
        raise ModelError(f"{path.name}:{error.position[0]}", f"the XML is invalid: {error}", "correct it") from None
    except DefusedXmlException:
        raise ModelError(path.name, "it declares an XML entity, which is not allowed", "remove the <!ENTITY>") from None


def get_texts(element: Element, *tags: str) -> list[str]:
    """Return the stripped text of each child of `element` that has one of `tags`."""
    return ["".join(child.itertext()).strip() for child in element if child.tag in tags]


def get_text(element: Element, *tags: str) -> str:
    return " ".join(get_texts(element, *tags))
