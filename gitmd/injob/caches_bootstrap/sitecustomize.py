"""The bootstrap of a job that has lasting caches: the ordinary bootstrap, and then the caches.

The ordinary one runs in this module's namespace, so it takes this folder off the path and loads the user's own
`sitecustomize`.
"""

import os
import sys

if __name__ == "sitecustomize":
    _injob = os.path.dirname(os.path.dirname(__file__))
    exec(type(globals()["__loader__"])(__name__, f"{_injob}/bootstrap/sitecustomize.py").get_code(__name__))
    try:
        sys.modules["_gitm_caches"] = type(sys)("_gitm_caches")
        sys.modules["_gitm_caches"].__path__ = [f"{_injob}/caches"]
        __import__("_gitm_caches.start").start.start()
    except Exception:
        pass
