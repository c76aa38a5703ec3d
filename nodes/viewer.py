"""The node that draws a trace."""

from comfy_api.latest import io, ui

from ..ddit_core.sampling.trace import Trace
from ..ddit_core.ui.charts import draw_schedule
from .common import CATEGORY, TraceType, to_image_tensor


class DDiTScheduleViewer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTScheduleViewer",
            display_name="Patch Schedule Viewer",
            category=CATEGORY,
            description="Shows which patch size each step used, why, and how long it took.",
            inputs=[TraceType.Input("trace", tooltip="From DDiT Sampler or DDiT Sampler Advanced.")],
            outputs=[
                io.Image.Output(display_name="chart", tooltip="The chart, to save."),
                io.String.Output(display_name="report", tooltip="A table with one line per step, and its reason."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, trace: Trace) -> io.NodeOutput:
        chart = to_image_tensor(draw_schedule(trace))
        return io.NodeOutput(chart, trace.format_table(), ui=ui.PreviewImage(chart))
