"""Helpers for the tests that drive a page."""

PHONE = {"width": 360, "height": 700}


def lines(page, index=0):
    """Return the traces of one of the page's plots, once it is drawn."""
    return page.wait_for_function("k => document.querySelectorAll('.plot')[k]?.data", arg=index).json_value()


def row(page, *cells):
    return page.get_by_role("row", name=" ".join(cells), exact=True)


def assert_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def fail_once(page, pattern, method="GET"):
    """Make the next such request fail as a proxy's would."""
    failed = []

    def handle(route):
        if failed or route.request.method != method:
            return route.continue_()
        failed.append(route)
        return route.fulfill(status=502, body="<h1>Bad Gateway</h1>")

    page.route(pattern, handle)
