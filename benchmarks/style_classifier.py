"""Classifies a text's style from word unigrams and bigrams, ignoring names."""

import re
from collections import Counter

from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

CHUNK_LENGTH = 2000  # Characters.
MAX_CHUNKS = 600  # Per style, to balance the classes.
STOP_WORD_COUNT = 500  # The most frequent words carry no information about a scene.
WORD = re.compile(r"[^\W\d_]+")


def split_chunks(text):
    """Return training chunks spaced evenly through `text`, and disjoint test chunks."""
    chunks = [text[start : start + CHUNK_LENGTH] for start in range(0, len(text), CHUNK_LENGTH)]
    test_chunks = chunks[::10]
    del chunks[::10]
    count = min(len(chunks), MAX_CHUNKS)
    return [chunks[index * len(chunks) // count] for index in range(count)], test_chunks


class StyleClassifier:
    """Naive Bayes, fitted on `books`, which maps each style's name to its text."""

    def __init__(self, books):
        parts = {style: split_chunks(text) for style, text in books.items()}
        self.held_out = {style: test_chunks for style, (_, test_chunks) in parts.items()}
        texts = [" ".join(training_chunks) for training_chunks, _ in parts.values()]
        # A name is a word that is seldom or never written in lower case.
        word_counts = Counter(WORD.findall(" ".join(texts)))
        self.common_words = {"i", "o"} | {
            word
            for word, count in word_counts.items()
            if word.islower()
            and count >= 0.1 * (word_counts[word.title()] + word_counts[word.upper()])
        }
        self.frequent_words = {word.lower() for word, _ in word_counts.most_common(STOP_WORD_COUNT)}
        self.pipeline = make_pipeline(
            CountVectorizer(tokenizer=self._tokenize_text, token_pattern=None, ngram_range=(1, 2)),
            MultinomialNB(alpha=0.1, fit_prior=False),
        ).fit(texts, list(parts))

    def compute_percentage(self, texts, style):
        """Return the percentage of `texts` that are classified as `style`."""
        return 100 * (self.pipeline.predict(texts) == style).mean()

    def find_names(self, text):
        capitalised = {word.lower() for word in WORD.findall(text) if word.istitle()}
        return {word for word in capitalised - self.common_words if len(word) > 3}

    def find_uncommon_words(self, text):
        """Return the infrequent lowercase words of `text`, which excludes names."""
        words = {word for word in WORD.findall(text) if word.islower() and len(word) > 2}
        return words - self.frequent_words - {"didn", "wasn", "don", "hadn", "couldn", "isn"}

    def _tokenize_text(self, text):
        return [word for word in WORD.findall(text) if word in self.common_words]
