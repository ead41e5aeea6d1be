"""What a user does on the page."""


def pick(page, files):
    """Takes a dict of names and contents."""
    listed = [{"name": n, "mimeType": "image/jpeg", "buffer": data} for n, data in files.items()]
    page.set_input_files("#pick", listed)


def drop(page, *paths):
    """As from a file manager, so folders are real ones. It lets go on entering an element."""
    chromium = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step, y in [("dragEnter", 30), ("drop", 300)]:
        chromium.send("Input.dispatchDragEvent", {"type": step, "x": 300, "y": y, "data": data})


def send_once(page):
    """Has the page leave a miss at that."""
    page.get_by_label("Send each miss again").uncheck()


def type_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
