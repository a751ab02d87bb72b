//! `snugmem explain`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use snugmem_trace::{Explain, Explanation};

use crate::args::ExplainArgs;
use crate::{Error, bar};

pub(crate) fn run(args: &ExplainArgs) -> Result<(), Error> {
    if let Some(page) = &args.html
        && is_same_file(page, &args.input.path)
    {
        return Err(Error::PageOverInput(page.clone()));
    }
    let explanation = bar::during(|progress| -> Result<_, Error> {
        let trace = crate::read(&args.input, &progress)?;
        Ok(Explain::new().progress(progress).run(&trace)?)
    })?;
    // The page comes first, so that a closed pipe does not lose it.
    if let Some(page) = &args.html {
        write_page(&explanation, page)?;
    }

    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        serde_json::to_writer(&mut out, &explanation).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        write!(out, "{explanation}")?;
    }
    Ok(out.flush()?)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    matches!([one, other].map(fs::canonicalize), [Ok(one), Ok(other)] if one == other)
}

fn write_page(explanation: &Explanation, path: &Path) -> Result<(), Error> {
    let written = File::create(path).and_then(|file| explanation.write_html(file));
    written.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Error::Output(error),
        _ => Error::Page(path.to_owned(), error),
    })
}
