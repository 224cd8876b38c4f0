"""Reading a report.html."""

import base64
import html
import re
from xml.etree import ElementTree


def sections(report):
    """The text under each heading."""
    parts = re.findall(r"<h2>(.*?)</h2>(.*?)</section>", report.read_text(), re.S)
    return {name: " ".join(html.unescape(re.sub("<.*?>", " ", body)).split()) for name, body in parts}


def figures(report):
    found = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', report.read_text())
    return [ElementTree.fromstring(base64.b64decode(html.unescape(each))) for each in found]
