# Three processors on one GPU, each on its own OCR-D workspace under ./data.
# Nothing here is about GPUs or memory: `gpu-share compose` adds that from .env.
#
#   cp env.example .env
#   gpu-share compose --card 12GiB -o compose.override.yaml
#   docker compose up --build

x-processor: &processor
  build:
    context: ../..
    dockerfile: examples/containers/Dockerfile
  user: "${RUN_AS:-1000:1000}"
  volumes:
    - ./data:/data

services:
  books:
    <<: *processor
    command: ocrd-sauvola-binarize -m books/mets.xml -I OCR-D-IMG -O OCR-D-BIN
  letters:
    <<: *processor
    command: ocrd-sauvola-binarize -m letters/mets.xml -I OCR-D-IMG -O OCR-D-BIN -P k 0.1
  newspapers:
    <<: *processor
    command: ocrd-sauvola-binarize -m newspapers/mets.xml -I OCR-D-IMG -O OCR-D-BIN -P radius 30
