"""Keeps the interpreter and several C extensions busy for two seconds."""

import hashlib
import json
import re
import time
import zlib


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


while time.process_time() < 2:
    fibonacci(18)
    text: str = json.dumps([{"a": i, "b": str(i)} for i in range(2000)])
    json.loads(text)
    re.findall(r"\d+", text)
    zlib.compress(text.encode())
    hashlib.sha256(text.encode() * 20).digest()
