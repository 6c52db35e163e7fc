"""The documents of the project, and their fenced code blocks."""

import re
from dataclasses import dataclass

from tests.support import ROOT

DOCUMENTS = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.M | re.S)


@dataclass(frozen=True)
class CodeBlock:
    document: str
    line_number: int
    language: str
    source: str

    def __str__(self):
        return f"{self.document}:{self.line_number}"


def read_document(document):
    return (ROOT / document).read_text()


def list_code_blocks(document):
    text = read_document(document)
    return [
        CodeBlock(document, text.count("\n", 0, match.start()) + 1, match[2], match[3])
        for match in FENCE.finditer(text)
    ]


def extract_code_blocks(document, language):
    return [block.source for block in list_code_blocks(document) if block.language == language]
