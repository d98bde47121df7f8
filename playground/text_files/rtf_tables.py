"""Control words and character sets from the RTF 1.9.1 specification."""

CHARACTER_BY_WORD = {
    "line": "\n",
    "tab": "\t",
    "emdash": "—",
    "endash": "–",
    "lquote": "‘",
    "rquote": "’",
    "ldblquote": "“",
    "rdblquote": "”",
    "bullet": "•",
    "emspace": "\u2003",
    "enspace": "\u2002",
    "qmspace": "\u2005",
    "zwj": "\u200d",
    "zwnj": "\u200c",
    "~": "\u00a0",
    "_": "-",
}
OMITTED_BY_WORD = {
    "footnote": "footnotes",
    "annotation": "comments",
    "object": "embedded objects",
    "mmath": "equations",
    **dict.fromkeys(("pict", "shppict", "shp", "do", "NeXTGraphic"), "pictures or text boxes"),
    **dict.fromkeys(("listtext", "pntext"), "list numbers"),
}
# Groups that are not body text, and that a writer need not mark with \*.
SKIPPED_DESTINATIONS = {
    *OMITTED_BY_WORD,
    *("info", "colortbl", "filetbl", "listtable", "listoverridetable", "revtbl", "template"),
    *(part + pages for part in ("header", "footer") for pages in ("", "l", "r", "f")),
    *(note + part for note in ("ftn", "aftn") for part in ("sep", "sepc", "cn")),
    *("atnid", "atnauthor", "bkmkstart", "bkmkend", "xe", "tc", "tcn", "pn"),
    *("nonshppict", "nonesttables", "shpgrp", "shptxt"),
}
CODE_PAGE_BY_CHARSET = {
    0: 1252,
    77: 10000,
    128: 932,
    129: 949,
    130: 1361,
    134: 936,
    136: 950,
    161: 1253,
    162: 1254,
    163: 1258,
    177: 1255,
    178: 1256,
    186: 1257,
    204: 1251,
    222: 874,
    238: 1250,
    78: 932,
    79: 949,
    80: 936,
    81: 950,
    85: 10006,
    86: 10081,
    88: 10029,
    89: 10007,
    254: 437,
    255: 850,
}
_MAC_ENCODINGS = {
    10000: "mac_roman",
    10006: "mac_greek",
    10007: "mac_cyrillic",
    10029: "mac_latin2",
    10081: "mac_turkish",
}


def get_encoding(code_page: int) -> str:
    return _MAC_ENCODINGS.get(code_page, f"cp{code_page}")
