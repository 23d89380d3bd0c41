"""Functions with the arguments and results of torch's and safetensors' own, for every format and source."""
