//! `snugmem explain`.

use std::io::{self, BufWriter, Write};

use snugmem_trace::{Explain, Reader};

use crate::args::ExplainArgs;
use crate::page::Place;
use crate::{Error, STANDARD_STREAM, bar};

pub(crate) fn run(args: &ExplainArgs) -> Result<(), Error> {
    let prints_page = args
        .html
        .as_ref()
        .is_some_and(|name| name == STANDARD_STREAM);
    if prints_page && args.json {
        return Err(Error::Usage(
            "--html - and --json would both be printed: give the page a file".into(),
        ));
    }
    let name = args.html.as_ref().filter(|_| !prints_page);
    let place = name
        .map(|name| Place::check(name, &args.input.path))
        .transpose()?;
    let explanation = bar::during(|progress| -> Result<_, Error> {
        let trace = crate::read(Reader::new().failed_gpu(), &args.input, &progress)?;
        Ok(Explain::new().progress(progress).run(&trace)?)
    })?;
    // The page comes first, so that a closed pipe does not lose it.
    if let Some(place) = place {
        place.write(&explanation)?;
    }

    let mut out = BufWriter::new(io::stdout().lock());
    if prints_page {
        explanation.write_html(&mut out)?;
    } else if args.json {
        serde_json::to_writer(&mut out, &explanation).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        write!(out, "{explanation}")?;
    }
    Ok(out.flush()?)
}
