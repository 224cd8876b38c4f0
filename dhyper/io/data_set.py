"""Which data set a BIDS tree comes from, so that another lab's subject 01 is not taken for this one's."""

import re
from collections.abc import Mapping
from typing import Any

from dhyper.io.bids_files import Tree

# The names that pipelines and templates write for everyone, and the folders that containers mount.
_GENERIC = frozenset(
    re.findall(
        r"\w+",
        """a bids bold d data dataset derivative derivatives example fmri fmriprep for here in input inputs
        mnt my n name neonatal nibabies none of out output outputs pipeline postprocessed postprocessing
        preprocessed preprocessing raw rawdata robust set sourcedata study the tmp todo unknown unnamed
        untitled workflow xcp""",
    )
)


def data_set_of(tree: Tree) -> str:
    """Text such as "doi:10.18112/openneuro.ds000001", or "" where nothing identifies the data set.

    It never depends on where the tree lies, and the tree's own description comes before the raw data set's.
    """
    return next(filter(None, (_identity(each.description()) for each in (tree, *tree.around()))), "")


def _identity(description: Mapping[str, Any]) -> str:
    sources = _objects(description.get("SourceDatasets"))
    urls = [str(source.get("URL", "")) for source in sources]
    cited = [*(source.get("DOI") for source in sources), *urls, description.get("SourceDatasetsURLs")]
    for text in [*cited, description.get("DatasetDOI")]:
        if doi := re.search(r"10\.\d{4,9}/[^\s'\"]+", str(text)):
            return "doi:" + re.sub(r"\.v\d+(\.\d+)*$", "", doi[0].lower())  # of any version
    for url in urls:
        if url.startswith(("http", "s3:")) and "doi.org" not in url:
            return "url:" + re.sub(r"(/versions/[\d.]+)?/*$", "", url.partition("//")[2])
    tools = _objects(description.get("GeneratedBy")) + _objects(description.get("PipelineDescription"))
    name = _words(description.get("Name"))
    if set(name) - _GENERIC - {word for tool in tools for word in _words(tool.get("Name"))}:
        return "name:" + " ".join(name)
    for path in [*(links.get("raw") for links in _objects(description.get("DatasetLinks"))), *urls]:
        if "doi.org" not in str(path) and set(_words(str(path or "").removeprefix("file:"))) - _GENERIC:
            return "path:" + str(path).removeprefix("file://").rstrip("/")
    return ""


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _words(text: Any) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold()) if isinstance(text, str) else []
