"""The API's reference page."""

from playwright.sync_api import expect

from gradwire_server.routes.table import ENDPOINTS
from support.browser import assert_fits_a_phone
from support.server import serving


def test_every_route_can_be_tried_as_it_stands_with_the_dashboards_key(page):
    with serving(api_keys="ada:open-sesame") as api:
        page.add_init_script("sessionStorage.setItem('gradwire.key', 'open-sesame')")
        page.goto(f"{api.url}/docs")
        for endpoint in ENDPOINTS:
            api.at("docs-example").send("DELETE", "", {"Authorization": "Bearer open-sesame"})
            route = page.locator(f".opblock[id$='-{endpoint.name}']")
            route.locator(".opblock-summary-control").click()
            route.get_by_role("button", name="Execute").click()
            status = route.locator(".live-responses-table tbody .response-col_status")
            expect(status, endpoint.name).to_have_text(str(endpoint.status))
            assert all(box.input_value().count("\n") < 80 for box in route.locator("textarea").all())
            if endpoint is not ENDPOINTS[-1]:
                route.locator(".opblock-summary-control").click()
        assert_fits_a_phone(page)
