"""The mini models, which need no download."""

from comfy_api.latest import io

from ..ddit_core.demo.families import MINI_FAMILIES
from ..ddit_core.demo.models import load_demo
from ..ddit_core.demo.prompts import SLOTS
from .common import CATEGORY


class DDiTDemoLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        words = " ".join(f"{slot.capitalize()}: {', '.join(choices)}." for slot, choices in SLOTS.items())
        return io.Schema(
            node_id="DDiTDemoLoader",
            display_name="DDiT Demo Loader",
            category=CATEGORY,
            description=f"Tiny models that draw shapes. Try 'three striped red rings on wavy navy'. {words}",
            inputs=[
                io.Combo.Input(
                    "name",
                    list(MINI_FAMILIES),
                    tooltip="mini-flux makes images: 512 px, CFG 3. mini-wan makes clips: 256 px, length 17, CFG 2. "
                    "mini-edit edits an image from ReferenceLatent, as in 'make them blue': 256 px, CFG 2.5.",
                )
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(*load_demo(name))
