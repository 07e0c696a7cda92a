apiVersion: v2
name: raydec
description: A speculative-decoding server for mixture-of-experts language models, as a RayService
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
annotations:
  rayVersion: 2.61.0  # must match the image's Ray, which deploy/constraints.txt pins
