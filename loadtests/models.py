"""The real models that the load tests run, by their Hugging Face ids."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
