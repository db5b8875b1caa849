//! The searches that ship with the built-in kernels. `scripts/history.py` measures them.

use std::sync::LazyLock;

use kernelyard_core::selector::ShippedSearch;

pub(crate) fn searches() -> &'static [ShippedSearch] {
    static SEARCHES: LazyLock<Vec<ShippedSearch>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("searches.json")).expect("a test reads this file")
    });
    &SEARCHES
}

#[cfg(test)]
mod tests {
    use crate::Runtime;

    #[test]
    fn each_search_is_of_variants_that_its_kernel_has() {
        let rt = Runtime::builder().devices(["cpu"]).without_profile().build().unwrap();
        let kernels = rt.kernels().list();
        assert!(!super::searches().is_empty());
        for search in super::searches() {
            let name = (&*search.operation, &*search.kernel);
            let kernel = kernels.iter().find(|it| (it.operation().name(), it.name()) == name);
            let ranking = kernel.map(|it| search.ranking(it.template())).unwrap_or_default();
            assert_eq!(ranking.len(), search.variants.len(), "{name:?}: run scripts/history.py");
        }
    }
}
