# What the chart checks a layout against, for each model that a profile uses: the tp sizes that divide its heads,
# its number of layers, its context length, and its weights in whole GB for each value of quantize.
nvidia/Kimi-K2.6-NVFP4: {tp: [1, 2, 4, 8, 16, 32, 64], layers: 61, context: 262144, weights: {none: 595, int4: 581, int8: 586}}
openai/gpt-oss-120b: {tp: [1, 2, 4, 8, 16, 32, 64], layers: 36, context: 131072, weights: {none: 65, int4: 63, int8: 64}}
Qwen/Qwen3.5-122B-A10B: {tp: [1, 2, 4, 8, 16], layers: 48, context: 262144, weights: {none: 244, int4: 70, int8: 130}}
poolside/Laguna-XS-2.1: {tp: [1, 2, 4, 8, 16], layers: 40, context: 262144, weights: {none: 66, int4: 19, int8: 35}}
HuggingFaceTB/SmolLM2-135M-Instruct: {tp: [1, 3, 9], layers: 30, context: 8192, weights: {none: 0, int4: 0, int8: 0}}
