"""Adds the quality metrics to a report. Each cached image is read once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ..utils.errors import import_optional
from ..utils.progress import ProgressCallback
from .cache import SampleCache, get_cached_features
from .estimate import GROUP_COUNT, Estimate
from .report import Report
from .runner import Runner
from .scores.dino import Dino
from .scores.extras import SCORE_LOADERS
from .scores.metrics import Moments, compare_frames, estimate_distance
from .settings import Case


class Scorer:
    """`second_cases` are the baseline's with other seeds. Without them, no distances between sets are measured."""

    def __init__(
        self, runner: Runner, second_cases: Sequence[Case], cache_directory: Path, progress: ProgressCallback,
        extras: Sequence[str], dtype: torch.dtype,
    ) -> None:  # fmt: skip
        import_optional("kornia")
        self.runner, self.second_cases, self.progress = runner, second_cases, progress
        self.extract_features = partial(get_cached_features, cache_directory, Dino(progress, dtype))
        self.extras = {name: SCORE_LOADERS[name](progress) for name in extras}
        self.group_count = min(GROUP_COUNT, len(second_cases))
        self.references = self._compute_moments(runner.iter_references() if second_cases else (), "reference image")

    def _compute_moments(self, clips: Iterable[Tensor], description: str) -> Moments:
        moments = Moments(group_count=self.group_count)
        for number, frames in enumerate(clips, 1):
            self.progress(0, 1, f"Scoring {description} {number}")
            moments.add_features(self.extract_features(frames))
        return moments

    def add_scores(self, report: Report, caches: Sequence[SampleCache], on_case: Callable[[str], None]) -> None:
        """Add the metrics to each row of `report`, from the corresponding one of `caches`."""
        cases, size = report.cases, (report.settings.height, report.settings.width)
        scores = [defaultdict[str, list[float]](list) for _ in caches]
        moments = [Moments(group_count=self.group_count) for _ in caches]
        for number, case in enumerate(cases, 1):
            on_case(f"Scoring image {number} of {len(cases)}")
            score_edit = self.runner.dataset.create_edit_scorer(case.prompt, *size, self.extract_features)
            for index, cache in enumerate(caches):
                features, values = self.extract_features(frames := cache.get_frames(case)), {}
                if index == 0:
                    baseline, baseline_features = frames, features
                else:
                    values = compare_frames(frames, baseline)
                    values["dino_similarity"] = float(cosine_similarity(features, baseline_features).mean())
                for name, value in (values | (score_edit(frames, baseline) if score_edit else {})).items():
                    scores[index][name].append(value)
                if self.second_cases:
                    moments[index].add_features(features)
        for row, row_scores in zip(report.rows, scores, strict=True):
            row.metrics.update({name: Estimate.from_mean(values) for name, values in row_scores.items()})
        self._add_distances(report, caches[0], moments)
        for row, cache in zip(report.rows, caches, strict=True):
            for name, compute_score in self.extras.items():
                row.metrics[name] = compute_score(
                    (case.prompt, cache.get_frames(case)[0], caches[0].get_frames(second_case)[0])
                    for case, second_case in zip(cases, self.second_cases, strict=True)
                )

    def _add_distances(self, report: Report, baseline: SampleCache, moments: Sequence[Moments]) -> None:
        """Add each row's distance to a target set minus the baseline's, so that another composition costs nothing."""
        second_set = self._compute_moments(map(baseline.get_frames, self.second_cases), "stock's further image")
        for name, target in {"reference_distance": self.references, "excess_distance": second_set}.items():
            if target.sums:
                baseline_distance = estimate_distance(moments[0], target)
                report.baseline_distances[name] = baseline_distance.value
                for row, row_moments in zip(report.rows[1:], moments[1:], strict=True):
                    self.progress(1, 1, f"Scoring {row.name}")
                    row.metrics[name] = estimate_distance(row_moments, target) - baseline_distance
