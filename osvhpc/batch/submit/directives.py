"""One directive: its words, and the slips of typing and pasting that have only one meaning."""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

from osvhpc.batch.submit import qsub, sbatch
from osvhpc.core.errors import UsageError

_QUOTED = r"""'([^']*)'|"([^"]*)"|\\(.?)"""
# To qsub, a comment starts at a # after a space. To sbatch, it starts at any.
_QSUB_PIECE = re.compile(_QUOTED + r"""|([^\s'"\\]+)|(\s+(?:#.*)?)""", re.S | re.A)
_SBATCH_PIECE = re.compile(_QUOTED + r"""|([^\s'"\\#]+)|(\s+|#.*)""", re.S | re.A)
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")
_ASSIGNMENT = re.compile(r"[a-z_]+=.")


class Directive(NamedTuple):
    words: list[str]
    is_mended: bool
    """Whether the batch system would have read other words."""


def split(text: str, piece: re.Pattern[str] = _QSUB_PIECE) -> list[str]:
    """As qsub splits a directive: a backslash is plain within either kind of quotes."""
    words: list[str | None] = [None]
    position = 0
    while position < len(text):
        if not (match := piece.match(text, position)):
            raise UsageError(f"unmatched {text[position]}", "close the quote")
        if match[5]:
            words.append(None)
        else:
            words[-1] = (words[-1] or "") + "".join(match.groups(""))
        position = match.end()
    return [word for word in words if word is not None]


def join(prefix: str, words: list[str]) -> str:
    """A line that splits into WORDS. Only what would not survive is quoted."""
    quoted = (
        word if re.fullmatch(r"""[^\s'"\\#]+""", word) else shlex.quote(word) for word in words
    )
    return " ".join([prefix, *quoted])


def _continues(before: str, word: str) -> bool:
    """Whether a space has cut a list in two, as in `mem=4 gb` or `nodes=1: ppn=2`."""
    is_unit = before[-1:].isdecimal() and re.fullmatch("[kmgt]b?", word, re.I)
    is_cut = before.endswith((",", ":", "=", "+")) or word.startswith((",", ":", "=", "+"))
    return bool(is_unit or is_cut) and not word.startswith("-")


def of_qsub(text: str) -> Directive:
    typed, words = split(text), list[str]()
    for word in map(qsub.with_hyphens, split(_ODD_SPACE.sub(" ", text))):
        in_list = words[-2:-1] == ["-l"] or (bool(words) and re.match("-l.", words[-1]))
        in_other_list = words[-2:-1] in (["-v"], ["-M"]) and words[-1].endswith(",")
        if (in_list or in_other_list) and _continues(words[-1], word):
            words[-1] += word
        elif in_list and _ASSIGNMENT.match(word):
            words += ["-l", word]
        else:
            words.append(word)
    return Directive(words, words != typed)


def of_sbatch(text: str) -> Directive:
    typed, words = split(text, _SBATCH_PIECE), list[str]()
    for word in map(sbatch.with_hyphens, split(_ODD_SPACE.sub(" ", text), _SBATCH_PIECE)):
        is_long = bool(words) and words[-1].startswith("--") and not word.startswith("-")
        if is_long and (words[-1].endswith(("=", ",")) or word.startswith("=")):
            words[-1] += word
        else:
            words.append(word)
    return Directive(words, words != typed)
