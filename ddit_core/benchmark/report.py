"""The results of a comparison, as tables and as JSON."""

import json
import math
from dataclasses import asdict, dataclass, field

from .estimate import Estimate
from .settings import Case, CompareSettings

MIN_DISTANCE_IMAGE_COUNT = 4  # with fewer images, the distances between sets are not measured
JSON_KEYS = {"metrics": "figures", "replicates": "parts", "baseline_distances": "stock_distances"}  # by field name
COLUMNS = {  # a title and a count of decimals, by the metric's key in report.json
    "speedup": ("Speed-up by the clock", 2),
    "speedup_in_evaluations": ("In evaluations", 2),
    "seconds": ("Seconds", 2),
    "peak_gib": ("Peak GiB", 1),
    "reference_distance": ("Reference distance", 0),
    "excess_distance": ("Excess distance", 0),
    "kept_psnr": ("Kept parts, dB", 1),
    "kept_psnr_change": ("Over stock's", 2),
    "edit_right": ("Edit right, %", 0),
    "psnr": ("PSNR", 1),
    "ssim": ("SSIM", 3),
    "dino_similarity": ("DINOv2 similarity", 3),
    "sharpness": ("Sharpness", 2),
    "frame_change": ("Frame change", 2),
    "fid": ("FID", 1),
    "clip": ("CLIP score", 1),
    "image_reward": ("ImageReward", 3),
}

type Table = list[list[str]]  # the first row is the header


@dataclass(frozen=True)
class Row:
    name: str
    family: str
    metrics: dict[str, Estimate]
    calls: dict[str, tuple[float, float]]  # by step kind: the mean count per run, and the median seconds
    signal: dict[int, tuple[float, float]]  # by step index: the mean and the standard deviation over cases

    @property
    def speedup(self) -> float:
        return self.metrics.get("speedup_in_evaluations", self.metrics["speedup"]).value


@dataclass
class Report:
    machine: str
    settings: CompareSettings
    cases: list[Case]
    rows: list[Row] = field(default_factory=list)  # the baseline's is first
    baseline_distances: dict[str, float] = field(default_factory=dict)  # already subtracted from each row's
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        data = asdict(self, dict_factory=lambda items: {JSON_KEYS.get(name, name): value for name, value in items})
        return json.dumps(data, indent=1)

    def to_markdown(self) -> str:
        def format_row(cells: list[str]) -> str:
            return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"

        tables = ([header, ["---"] * len(header), *rows] for header, *rows in self.build_tables())
        return "\n\n".join("\n".join(map(format_row, table)) for table in tables)

    def build_tables(self) -> list[Table]:
        keys = [key for key in COLUMNS if any(key in row.metrics for row in self.rows)]
        table = [["Set-up", *(COLUMNS[key][0] for key in keys)]]
        for row in self.rows:
            cells = (row.metrics[key].format_value(COLUMNS[key][1]) if key in row.metrics else "" for key in keys)
            table.append([row.name, *cells])
        return [table for table in (table, self._build_paired_table()) if table[1:]]

    def _build_paired_table(self) -> Table:
        """Return each DDiT row's distances minus those of the row nearest in speed from each other family."""
        ddit_rows = [row for row in self.rows[1:] if row.family.startswith("DDiT")]
        other_rows = [row for row in self.rows[1:] if not row.family.startswith("DDiT")]
        keys = list(self.baseline_distances)
        table = [["Set-up", "Less", "Speed against it", *(f"{COLUMNS[key][0]}, paired" for key in keys)]]
        for row in ddit_rows if keys else ():
            for family in dict.fromkeys(other.family for other in other_rows):
                candidates = (other for other in other_rows if other.family == family)
                nearest = min(candidates, key=lambda other: abs(math.log(other.speedup / row.speedup)))
                differences = ((row.metrics[key] - nearest.metrics[key]).format_value(0) for key in keys)
                table.append([row.name, nearest.name, f"{row.speedup / nearest.speedup:.2f}", *differences])
        return table
