"""Write the weighted mean of several checkpoints of one model, in bounded memory.

examples:
  lazyckpt average run/checkpoint-400 run/checkpoint-500 soup/
  lazyckpt average s3://models/run7 s3://models/release/ --last 3
  lazyckpt average a.ckpt b.ckpt model.safetensors --under state_dict --weights 1 3
  lazyckpt average math-model code-model base-model merged/ --weights 1 1 -1
"""

import argparse
from contextlib import closing

from lazyckpt._checkpoint.open import new_open_state
from lazyckpt._cli import convert
from lazyckpt._cli.options import SOURCE_HELP, positive, source_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=f"{SOURCE_HELP}; the last gives the config")
    parser.add_argument("dest", metavar="DEST", help=convert.DEST_HELP)
    about = "a number for each SOURCE, which may be negative; the result is divided by their sum"
    parser.add_argument("--weights", type=_numbers, nargs="+", metavar="W", help=about)
    parser.add_argument("--last", type=positive, metavar="N", help="SOURCE is a run's folder: take its last N")
    convert.add_choice_options(parser)
    convert.add_output_options(parser)


def _numbers(text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number; put --weights after DEST") from None


def run(arguments: argparse.Namespace) -> int:
    from lazyckpt._checkpoint.average import open_inputs
    from lazyckpt._convert.average import average_of_chosen
    from lazyckpt._convert.select import Choice

    options = source_options(arguments)
    limits = options.pop("limits")
    sources = arguments.sources if len(arguments.sources) > 1 else arguments.sources[0]
    with closing(new_open_state(**options)) as open_state:
        view = average_of_chosen(
            open_inputs(sources, arguments.last, open_state, limits),
            arguments.weights and [weight for given in arguments.weights for weight in given],
            dict(arguments.config) or None,
            Choice(arguments.under, arguments.drop, arguments.select, arguments.exclude),
            arguments.dequantize,
            arguments.dtype,
        )
        return convert.write(
            view, arguments, storage_options=options["storage_options"], connections=arguments.connections
        )
