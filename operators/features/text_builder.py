"""The compiler's rules for text. A text is its stemmed words, and so is a constant that meets one."""

from adloom.operators.features.builder import Builder
from adloom.operators.features.definition import DefinitionError
from adloom.operators.features.graph import SELECTIONS, Node, is_list, item_type
from adloom.schemas.words import Analyzed, source_of, words_of


class TextBuilder(Builder):
    def __init__(self, language: str) -> None:
        super().__init__()
        self._language = language

    def text(self, column: str, label: str) -> Node:
        """A column of text as one value, so that texts of the same words are one key."""
        return self._input(Analyzed(column, "phrase", self._language), label)

    def is_text(self, node: Node) -> bool:
        """Whether it is a text, or what an aggregate kept of one."""
        if node.op == "read" and node.params[0] in SELECTIONS:
            node = self.nodes[self.nodes[node.inputs[0]].inputs[2]]
        return node.op == "input" and node.dtype == "string" and Analyzed.named(node.params[0]) is not None

    def words(self, node: Node) -> Node:
        """The distinct words of a field or a constant."""
        if node.op == "constant" and item_type(node.dtype) == "string":
            words = sorted(set(words_of(" ".join(node.params), self._language)))
            if not words:
                raise DefinitionError(f"{self.describe(node)} has no words; write some.")
            return self.node("constant", "string[]", params=tuple(words))
        if node.op != "input" or item_type(node.dtype) != "string":
            raise DefinitionError(
                f"only a field or a constant has words, not {self.describe(node)}; pass one such as ad.title."
            )
        return self._input(Analyzed(source_of(node.params[0]), "words", self._language), self.labels[node.id])

    def overlap(self, first: Node, second: Node) -> Node:
        lists = [node for node in (first, second) if is_list(node.dtype)]
        if not lists or any(self.is_text(node) and not is_list(node.dtype) for node in (first, second)):
            return self.node("overlap", "int", self.words(first), self.words(second))
        first, second = self.alike(first, second, "overlap()")
        if len(lists) == 2:
            return self.node("overlap", "int", first, second)
        items, value = (first, second) if is_list(first.dtype) else (second, first)
        held = self.node("contains", "bool", value, items)
        none = self.node(
            "when", "int", self.node("not", "bool", held), self.constant(0, "int"), self.constant(None, "int")
        )
        return self.node("when", "int", held, self.constant(1, "int"), none)

    def has_words(self, text: Node, other: Node) -> Node:
        """Whether a text holds every word of another."""
        wanted = self.words(other)
        shared = self.node("overlap", "int", self.words(text), wanted)
        return self.node("equal", "bool", shared, self.node("length", "int", wanted))

    def alike(self, first: Node, second: Node, use: str) -> tuple[Node, Node]:
        return super().alike(self._beside(first, second), self._beside(second, first), use)

    def _beside(self, node: Node, other: Node) -> Node:
        """A constant or a field as a text, where the other is one."""
        if not self.is_text(other) or item_type(node.dtype) != "string":
            return node
        if node.op == "constant":
            phrases = (" ".join(words_of(each, self._language)) for each in node.params)
            return self.node("constant", node.dtype, params=tuple(phrases))
        is_plain = node.op == "input" and node.dtype == "string"
        return self.text(source_of(node.params[0]), self.labels[node.id]) if is_plain else node

    def _input(self, column: Analyzed, label: str) -> Node:
        node = self.node("input", column.dtype, params=(column.name,))
        self.labels[node.id] = label
        return node
