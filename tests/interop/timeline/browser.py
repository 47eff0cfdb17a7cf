"""Debian's Chromium, driven through the DevTools protocol on a pair of pipes. It can reach no host."""

import base64
import json
import os
import select
import subprocess

FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --hide-scrollbars "
    "--remote-debugging-pipe --disable-background-networking --disable-component-update --no-proxy-server"
)


class Browser:
    def __init__(self, profile):
        # Chromium reads descriptor 3 and writes descriptor 4.
        script = f'exec chromium {FLAGS} "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
        options = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}", "about:blank"]
        self.process = subprocess.Popen(
            ["sh", "-c", script, "sh", *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.unread, self.calls, self.events, self.session = b"", 0, [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log", "Inspector"):
            self.call(f"{domain}.enable")

    def close(self):
        self.session = {}
        self.call("Browser.close")
        self.process.communicate(timeout=60)

    def _receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 300)[0], "Chromium hangs"
            more = os.read(self.process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has ended"
            self.unread += more
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        assert message.get("method") != "Page.javascriptDialogOpening", "the page ran a script that was data"
        assert message.get("method") != "Inspector.targetCrashed", "the page has crashed"
        return message

    def call(self, method, **params):
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self._receive()).get("id") != self.calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, file, scheme="light", width=1200, height=720):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => e.textContent)")

    def click(self, selector, across=0.5, down=0.5):
        box = self.evaluate(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def type(self, selector, text):
        self.click(selector)
        self.call("Input.insertText", text=text)

    def choose(self, selector, label):
        self.evaluate(f"""{{
            const list = document.querySelector({json.dumps(selector)});
            list.value = [...list.options].find((option) => option.text === {json.dumps(label)}).value;
            list.dispatchEvent(new Event("change"));
        }}""")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def complaints(self):
        """Exceptions, the console's errors, and every request but that for the page itself."""
        requests = [event["request"]["url"] for event in self.seen("Network.requestWillBeSent")]
        return self.seen("Runtime.exceptionThrown") + self.seen("Log.entryAdded") + requests[1:]
