"""Compare preprocessing candidates by their accuracy on the same labeled images, with few forward passes."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import batched

import numpy as np

type Index = tuple[int, int, int]  # of a candidate's normalization, size and framing; lower values are more common

DEFAULT_INDEX = (0, 0, 0)
BATCH_SIZE = 16  # images after each of which a candidate may be eliminated
FUTILITY_IMAGE_COUNT = 32  # images on which a candidate must beat a constant prediction, if no other does
MIN_CONFIRMATION_IMAGE_COUNT = 32  # fewer images could not reveal a loss of `MAX_ACCURACY_LOSS`
CONFIDENCE_MULTIPLIER = 1.645  # standard errors of a one-sided 95% bound
REFUTATION_MULTIPLIER = 2.2  # standard errors; the smallest sufficient evidence is 6 wins and no loss
MAX_ACCURACY_LOSS = 0.05  # the bound on what a rival may gain over the selected candidate
MAX_PROBABILITY_DISTANCE = 0.1  # the mean total variation distance up to which two candidates are interchangeable
MAX_SIDE_RATIO = 1.5  # of the input sizes of two interchangeable candidates


class CandidateSearch:
    """A coordinate search that stops evaluating a candidate once the remaining images can't change the outcome.

    Args:
        sides: The geometric mean of each candidate's input height and width, in order of preference.
        predict: Returns a candidate's probabilities [n, classes] for n image indices, or None if the network rejects
            its input. It must cache its results.
        labels: The true class of each image.
    """

    def __init__(
        self,
        sides: Mapping[Index, float],
        predict: Callable[[Index, Sequence[int]], np.ndarray | None],
        labels: np.ndarray,
    ) -> None:
        self.sides = sides
        self.predict = predict
        self.labels = labels
        self.is_majority_class = labels == np.bincount(labels).argmax()

    def refute_default(self) -> tuple[bool]:
        """Return whether some candidate is significantly more accurate than the default, as a tuple for the cache."""
        default = self._evaluate(DEFAULT_INDEX)

        def is_significantly_better(is_correct: np.ndarray) -> bool:
            return _bound_gain(is_correct, default, -REFUTATION_MULTIPLIER) > 0

        # If even a perfect candidate would fail the test, no search is needed.
        if not is_significantly_better(np.ones_like(default)):
            return (False,)
        return (is_significantly_better(self._evaluate(self._search()[0])),)

    def select_candidate(self) -> tuple[int, int, int]:
        """Select a confirmed default, or else the most common candidate within one standard error of the most accurate.

        Returns:
            Its position in `sides`, its number of correct predictions, and the position of a rival that the images
            can't exclude. That is -1 if there is none, and its own position if it is no better than a constant.
        """
        if self._confirm_default():
            return 0, int(self._evaluate(DEFAULT_INDEX).sum()), -1
        best, visited = self._search()
        selected = best
        rival: Index | None = best
        if self._beats_constant(best):
            contenders = (index for index in visited if self._is_contender(index, best))
            preferred = next(
                index for index in contenders if _bound_gain(self._evaluate(index), self._evaluate(best), 1) >= 0
            )
            is_sufficient = self._beats_constant(preferred) and self._find_rival(preferred, best, visited) is None
            selected = preferred if is_sufficient else best
            rival = self._find_rival(selected, best, visited)
        positions = list(self.sides)
        correct_count = int(self._evaluate(selected).sum())
        return positions.index(selected), correct_count, -1 if rival is None else positions.index(rival)

    def _confirm_default(self) -> bool:
        """Return whether every much smaller size is significantly worse than the default, and no candidate is better.

        A network's accuracy is nearly constant from its training size upward, so only a tie with a much smaller size
        is evidence against the default.
        """
        if len(self.labels) < MIN_CONFIRMATION_IMAGE_COUNT or not self._beats_constant(DEFAULT_INDEX):
            return False
        default = self._evaluate(DEFAULT_INDEX)

        def is_better(is_correct: np.ndarray) -> bool:
            is_significant = _bound_gain(is_correct, default, -REFUTATION_MULTIPLIER) > 0
            return is_significant or _bound_gain(is_correct, default, 0) > MAX_ACCURACY_LOSS

        neighbors = [index for index in self.sides if self._is_neighbor(index, DEFAULT_INDEX)]
        smaller = [index for index in neighbors if MAX_SIDE_RATIO * self.sides[index] < self.sides[DEFAULT_INDEX]]
        if any(self._is_contender(index, DEFAULT_INDEX) for index in smaller):
            return False
        return not any(self._satisfies(index, default, is_better) for index in neighbors if index not in smaller)

    def _search(self) -> tuple[Index, list[Index]]:
        """Return the most accurate candidate, and all the candidates that were compared, in order of preference."""
        best = DEFAULT_INDEX
        visited = {best}
        while pending := [index for index in self.sides if index not in visited and self._is_neighbor(index, best)]:
            visited.update(pending)
            for index in sorted(pending, key=lambda index: -self._evaluate(index, BATCH_SIZE).sum()):
                if self._is_more_accurate(index, best):
                    best = index
        return best, sorted(visited)

    def _is_more_accurate(self, index: Index, best: Index) -> bool:
        """Return whether candidate `index` is a contender with more correct predictions than `best`."""
        baseline = self._evaluate(best)
        if not self._is_contender(index, best, FUTILITY_IMAGE_COUNT):
            return False
        return self._satisfies(index, baseline, lambda is_correct: is_correct.sum() > baseline.sum())

    def _satisfies(self, index: Index, baseline: np.ndarray, condition: Callable[[np.ndarray], bool]) -> bool:
        """Return whether the correctness of candidate `index` on all images satisfies a monotonic `condition`.

        Unevaluated images count as correct. A candidate can gain only where `baseline` is wrong, so those come first.
        """
        is_correct = np.ones_like(baseline)
        for images in (np.flatnonzero(~baseline), np.flatnonzero(baseline)):
            for batch in map(list, batched(images.tolist(), BATCH_SIZE // 2)):
                if not condition(is_correct) or (probabilities := self.predict(index, batch)) is None:
                    return False
                is_correct[batch] = probabilities.argmax(1) == self.labels[batch]
        return condition(is_correct)

    def _is_neighbor(self, index: Index, best: Index) -> bool:
        """Return whether `index` is tried while `best` leads. Usually that is if they differ in one coordinate."""
        normalization, size, framing = index
        if (normalization, framing) == (best[0], 0) or np.not_equal(index, best).sum() == 1:
            return True
        # At chance level, one wrong coordinate can hide another. The second size is the images' own, if they have one.
        return (size == best[1] or (size, framing) == (1, 0)) and not self._beats_constant(best)

    def _is_contender(self, index: Index, best: Index, image_count: int | None = None) -> bool:
        """Return whether the network accepts candidate `index`, and it never falls significantly behind `best`.

        Only the first `image_count` images are compared, or all.
        """
        if index != best and not self._beats_constant(best):  # otherwise every candidate at chance level would remain
            is_correct = self._evaluate(index, FUTILITY_IMAGE_COUNT)
            if is_correct.sum() <= self.is_majority_class[:FUTILITY_IMAGE_COUNT].sum():
                return False
        return self.predict(index, [0]) is not None and all(
            _bound_gain(self._evaluate(index, count), self._evaluate(best, count), CONFIDENCE_MULTIPLIER) >= 0
            for count in range(BATCH_SIZE, len(self.labels[:image_count]) + BATCH_SIZE, BATCH_SIZE)
        )

    def _beats_constant(self, index: Index) -> bool:
        """Return whether candidate `index` is significantly more accurate than predicting the most frequent class."""
        return _bound_gain(self.is_majority_class, self._evaluate(index), CONFIDENCE_MULTIPLIER) < 0

    def _find_rival(self, selected: Index, best: Index, visited: list[Index]) -> Index | None:
        """Return a contender of `best` that may be much more accurate than `selected`, or is not interchangeable."""
        for index in sorted(visited, key=self.sides.__getitem__):  # small inputs are cheap, and one rival is enough
            if not self._is_contender(index, best):
                continue
            distance = np.abs(self._predict(index) - self._predict(selected)).sum(1).mean() / 2
            gain = _bound_gain(self._evaluate(index), self._evaluate(selected), CONFIDENCE_MULTIPLIER)
            sides = self.sides[index], self.sides[selected]
            if max(sides) > MAX_SIDE_RATIO * min(sides) or distance > MAX_PROBABILITY_DISTANCE:
                return index
            if distance > 0 and gain > MAX_ACCURACY_LOSS:
                return index
        return None

    def _predict(self, index: Index) -> np.ndarray:
        """Return the probabilities [images, classes] of a candidate that the network accepts."""
        return np.asarray(self.predict(index, range(len(self.labels))))

    def _evaluate(self, index: Index, image_count: int | None = None) -> np.ndarray:
        """Return whether candidate `index` is correct on each of the first `image_count` images, or on all."""
        labels = self.labels[:image_count]
        probabilities = self.predict(index, range(len(labels)))
        return np.zeros(len(labels), bool) if probabilities is None else probabilities.argmax(1) == labels


def _bound_gain(is_correct: np.ndarray, baseline: np.ndarray, multiplier: float) -> float:
    """Return the accuracy of `is_correct` minus that of `baseline`, plus `multiplier` standard errors.

    The standard error is that of a paired test, with one pseudo-count so that it is positive without disagreements.
    """
    standard_error = math.sqrt((is_correct != baseline).sum() + 1)
    return float(is_correct.sum() - baseline.sum() + multiplier * standard_error) / len(baseline)
