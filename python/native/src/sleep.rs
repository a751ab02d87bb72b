//! Tags, and the calls that move the memory behind live blocks. `_sleep.py` describes them.

use pyo3::prelude::*;
use snugmem_runtime::{Tag, runtime};

use crate::exception;

/// The tag that a thread had before it entered another.
#[pyclass(frozen)]
pub(crate) struct OuterTag(Tag);

#[pymethods]
impl OuterTag {
    fn restore(&self) {
        self.0.make_current();
    }
}

#[pyfunction]
pub(crate) fn enter_tag(py: Python<'_>, name: &str) -> OuterTag {
    OuterTag(py.detach(|| runtime().tag(name)).make_current())
}

#[pyfunction]
pub(crate) fn sleep(
    py: Python<'_>,
    tags: Option<Vec<String>>,
    discard: Vec<String>,
) -> PyResult<()> {
    let (tags, discard) = (tags.as_deref().map(names), names(&discard));
    // SAFETY: `snugmem.sleep` asks this of its caller, and the host never touches these blocks.
    py.detach(|| unsafe { runtime().sleep(tags.as_deref(), &discard) })
        .map_err(exception)
}

#[pyfunction]
pub(crate) fn wake(py: Python<'_>, tags: Option<Vec<String>>) -> PyResult<()> {
    let tags = tags.as_deref().map(names);
    py.detach(|| runtime().wake(tags.as_deref()))
        .map_err(exception)
}

#[pyfunction]
pub(crate) fn unspill(py: Python<'_>) -> PyResult<u64> {
    // SAFETY: `snugmem.unspill` asks this of its caller, and the host never touches these blocks.
    py.detach(|| unsafe { runtime().unspill() })
        .map_err(exception)
}

#[pyfunction]
pub(crate) fn trim_host(py: Python<'_>) -> PyResult<u64> {
    py.detach(|| runtime().trim_host()).map_err(exception)
}

fn names(tags: &[String]) -> Vec<&str> {
    tags.iter().map(String::as_str).collect()
}
