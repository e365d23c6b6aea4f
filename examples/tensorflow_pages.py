"""A page processor on TensorFlow: prints the share of each page that is ink.

GPU_SHARE_MEMORY_LIMIT=2GiB python examples/tensorflow_pages.py page1.png page2.png
"""

import json
import sys

import gpu_share

WINDOW = 31


def main(paths: list[str]) -> None:
    gpu_share.apply(memory_limit="4GiB")  # a default: the operator's variable or .env outranks it

    import tensorflow as tf

    for path in paths:
        grey = tf.cast(tf.io.decode_image(tf.io.read_file(path), channels=1), tf.float32)[None]
        paper = tf.nn.avg_pool2d(grey, WINDOW, 1, "SAME")
        ink = tf.reduce_mean(tf.cast(grey < 0.85 * paper, tf.float32))
        print(json.dumps({"page": path, "ink": round(float(ink), 4)}))
    print(gpu_share.report(), file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
