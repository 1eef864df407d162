"""Looks at a page as people do: on a phone and on a desk, in light and dark, and on paper."""

import os
import subprocess
from pathlib import Path

LONG = "revenue_per_visitor_after_shipping_and_discounts_in_the_home_currency"
RIGHT_TO_LEFT = "קבוצה חדשה"
MARKUP = "<img src=x onerror=alert(1)>"

# For each piece of text that shows: whatever is wrong with it.
_FAULTS = """() => {
  const light = color => {
    const linear = v => v <= .04045 ? v / 12.92 : ((v + .055) / 1.055) ** 2.4;
    const [r, g, b] = color.match(/[\\d.]+/g).map(v => linear(v / 255));
    return .2126 * r + .7152 * g + .0722 * b + .05;
  };
  const ground = node => {
    while (getComputedStyle(node).backgroundColor === "rgba(0, 0, 0, 0)") node = node.parentElement;
    return getComputedStyle(node).backgroundColor;
  };
  const faults = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const range = document.createRange(), short = /(?<=^|\\s)([-+]?\\d[\\d,.]*%?|[a-z]{2,10})(?=$|\\s)/g;
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is too wide");
  if (document.querySelector("script, img, link, iframe")) faults.push("there is foreign markup");
  while (texts.nextNode()) {
    const text = texts.currentNode, parent = text.parentElement, words = text.data.trim();
    range.selectNode(text);
    const box = range.getBoundingClientRect(), style = getComputedStyle(parent);
    if (!words || !box.width) continue;
    if (!parent.closest(".scroll") && (box.left < 0 || box.right > innerWidth)) faults.push(`out of view: ${words}`);
    if (box.height < 10) faults.push(`too small: ${words}`);
    const ratio = light(parent.closest("svg") ? style.fill : style.color) / light(ground(parent));
    if (Math.max(ratio, 1 / ratio) < 4.5) faults.push(`too faint: ${words}`);
    if (/[\\u0590-\\u08ff]/.test(words) && !parent.closest("bdi")) faults.push(`not isolated: ${words}`);
    for (const word of parent.closest("pre, code") ? [] : text.data.matchAll(short)) {
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(each => each.top)).size > 1) faults.push(`broken: ${word[0]}`);
    }
  }
  return [...new Set(faults)].slice(0, 10);
}"""


class Browser:
    def __init__(self, chromium, pdftotext):
        self._chromium, self._pdftotext = chromium, pdftotext

    def open(self, url, login=None):
        credentials = {"username": login[0], "password": login[1]} if login else None
        page = self._chromium.new_page(http_credentials=credentials, viewport={"width": 1280, "height": 900})
        page.goto(url.as_uri() if isinstance(url, Path) else url)
        return page

    def inspect(self, page, name):
        """Checks the layout in each setting, and returns the text of the printed page."""
        folder = os.environ.get("SHOAL_SCREENSHOTS")
        page.emulate_media(color_scheme="dark")
        pdf = page.pdf(format="A4", path=folder and f"{folder}/{name}.pdf")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        # The print is as wide as the text on A4.
        for media, width in (("screen", 390), ("print", 688), ("screen", 1280)):
            page.set_viewport_size({"width": width, "height": 900})
            for scheme in ("dark", "light"):
                page.emulate_media(media=media, color_scheme=scheme)
                if folder and media == "screen":
                    page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
                faults = page.evaluate(_FAULTS)
                assert not faults, (name, width, scheme, faults)
        page.emulate_media(media="null")
        return subprocess.run(
            [self._pdftotext, "-layout", "-", "-"], input=pdf, capture_output=True, check=True
        ).stdout.decode()
