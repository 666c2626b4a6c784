"""Makes the manual's pictures of the dashboard, beside this file. It needs Playwright and Chromium."""

import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import gradwire as gw

rng = np.random.default_rng(0)
arms, radii = rng.integers(0, 3, 6000), rng.random(6000)
angles = 2.1 * arms + 7 * radii + 0.25 * rng.standard_normal(6000)

point, arm = gw.input("point", ["batch", 2]), gw.input("arm", ["batch"], dtype="int64")
hidden = gw.gelu(gw.nn.Linear(512, name="first")(point)).named("h1")
hidden = gw.gelu(gw.nn.Linear(512, name="second")(hidden)).named("h2")
loss = gw.cross_entropy(gw.nn.Linear(3, name="logits")(hidden), arm).named("loss")

with gw.connect() as client, sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    page = browser.new_page(viewport={"width": 1280, "height": 850}, device_scale_factor=1.25)
    session = client.session(loss, id="spirals", dtype="float32")
    session.assign({point: np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]), arm: arms})
    page.goto(f"{client.url}/#/sessions/spirals")
    page.wait_for_selector(".graph svg")
    job = session.start_training(loss, gw.optim.Adam(lr=1e-3), epochs=200, batch_size=400, validation=0.2)
    while job.refresh(0.1).progress.steps < 1200:
        pass
    page.screenshot(path=Path(__file__).with_name("dashboard.png"))
    job.cancel()

    page.set_viewport_size({"width": 1280, "height": 1140})
    page.goto(f"{client.url}/#/fit")
    page.get_by_role("button", name="Fit", exact=True).click()
    page.wait_for_selector(".plot.small .point")
    page.evaluate("scrollTo(0, 0)")
    page.screenshot(path=Path(__file__).with_name("fit.png"))
