"""The OCR-D side: pages in, PAGE-XML with a binarized image out."""

from typing import Any

from ocrd import OcrdPage, OcrdPageResult, OcrdPageResultImage, Processor
from ocrd_models.ocrd_page import AlternativeImageType

import gpu_share


class SauvolaBinarize(Processor):
    """Binarize each page by Sauvola's local threshold."""

    @property
    def executable(self) -> str:
        return "ocrd-sauvola-binarize"

    def setup(self) -> None:
        # PyTorch is imported here: after apply(), not for --dump-json, and once for all page workers.
        # OCR-D forks those after setup(), so nothing here may start CUDA.
        from ocrd_sauvola import sauvola

        self._binarize = sauvola.binarize

    def process_page_pcgts(self, *input_pcgts: Any, page_id: str | None = None) -> OcrdPageResult:
        pcgts: OcrdPage = input_pcgts[0]
        page = pcgts.get_Page()
        image, coordinates, _ = self.workspace.image_from_page(page, page_id, feature_filter="binarized")
        binary = self._binarize(image, self.parameter["radius"], self.parameter["k"], gpu_share.available())

        features = ",".join(filter(None, [coordinates["features"], "binarized"]))
        reference = AlternativeImageType(comments=features)
        page.add_AlternativeImage(reference)
        result = OcrdPageResult(pcgts)
        result.images.append(OcrdPageResultImage(binary, "IMG-BIN", reference))
        return result
