// The API key, which the dashboard and the reference page share for as long as the tab is open.

export const KEY_ITEM = "gradwire.key";

export const storedKey = () => sessionStorage.getItem(KEY_ITEM);
