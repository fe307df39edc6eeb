"""tantivy over the same titles, with the same rule of matching, ordered by BM25."""

import tantivy

from adloom.schemas.settings.search import SearchSettings

_HEAP_BYTES = 1 << 30  # so that the index is one segment


class Tantivy:
    def __init__(self, titles: list[str]) -> None:
        builder = tantivy.SchemaBuilder()
        builder.add_text_field("title", tokenizer_name="words", index_option="freq")
        self._schema, self._settings = builder.build(), SearchSettings()
        analysis = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple()).filter(tantivy.Filter.lowercase())
        self._analyzer = analysis.filter(tantivy.Filter.stemmer("english")).build()
        index = tantivy.Index(self._schema)
        index.register_tokenizer("words", self._analyzer)
        writer = index.writer(_HEAP_BYTES, 1)
        for title in titles:
            writer.add_document(tantivy.Document(title=title))
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()
        if self._searcher.num_segments != 1:
            raise AssertionError("With several segments, a hit's number is not its ad's.")

    def search(self, query: str, k: int, count: bool = False, any_word: bool = False) -> tantivy.SearchResult:
        """`any_word` drops `min_match`, which lets tantivy skip blocks by their best scores."""
        words = list(dict.fromkeys(self._analyzer.analyze(query)))
        terms = [tantivy.Query.term_query(self._schema, "title", word, "freq") for word in words]
        needed = 1 if any_word else self._settings.words_needed(len(words))
        if len(terms) == 1:
            asked = terms[0]
        elif needed == len(terms):
            asked = tantivy.Query.boolean_query([(tantivy.Occur.Must, term) for term in terms])
        else:
            asked = tantivy.Query.boolean_query([(tantivy.Occur.Should, term) for term in terms], needed)
        return self._searcher.search(asked, k, count)

    def best(self, query: str, k: int) -> list[int]:
        return [address.doc for _, address in self.search(query, k).hits]
