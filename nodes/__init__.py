"""The nodes. Ids, input names, their order and their choices are public: saved workflows hold them."""

from comfy_api.latest import ComfyExtension, io

from ..ddit_core.adapter.directory import register_adapter_directories
from ..ddit_core.demo import ADAPTERS_DIRECTORY
from ..ddit_core.ui import routes
from .compare import DDiTCompare, DDiTContender, DDiTTuner
from .demo import DDiTDemoLoader
from .loader import DDiTLoader, DDiTSchedule
from .samplers import DDiTSampler, DDiTSamplerAdvanced
from .trainer import DDiTTrainer
from .viewer import DDiTScheduleViewer


class DDiTExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            DDiTLoader,
            DDiTSchedule,
            DDiTSampler,
            DDiTSamplerAdvanced,
            DDiTScheduleViewer,
            DDiTDemoLoader,
            DDiTTrainer,
            DDiTCompare,
            DDiTContender,
            DDiTTuner,
        ]


def comfy_entrypoint() -> DDiTExtension:
    register_adapter_directories(ADAPTERS_DIRECTORY)
    routes.register_routes()
    return DDiTExtension()
