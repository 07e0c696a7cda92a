"""Sends one chat request, for `helm test`. Usage: first_request.py URL BODY. Retries until a router is ready."""

import json
import os
import sys
import time
import urllib.error
import urllib.request

RETRY_SECONDS = 5

url, body = sys.argv[1:]
headers = {"Content-Type": "application/json"}
if key := os.environ.get("RAYDEC_API_KEY"):
    headers["Authorization"] = f"Bearer {key.strip()}"
while True:
    try:
        answer = json.load(urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers)))
        break
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.code}: {error.read().decode()}")
    except OSError as error:
        print(f"waiting for {url}: {error}", flush=True)
        time.sleep(RETRY_SECONDS)
print(json.dumps(answer, indent=2))
sys.exit(0 if answer["usage"]["completion_tokens"] else "the answer is empty")
