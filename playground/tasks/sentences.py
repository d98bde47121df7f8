"""Finds where sentences end, by the rule that `finish_sentence` uses."""

from playground.engine.job import Job, Work
from playground.protocol.options import SentencesOptions
from playground.protocol.replies import SentenceEnds
from playground.tasks.task import Task
from playground.tokenization.sentences import find_sentence_ends


class FindSentenceEnds(Task[SentencesOptions]):
    def run(self, job: Job) -> Work[SentenceEnds]:
        yield from ()
        return SentenceEnds([find_sentence_ends(text) for text in self.options.texts])
