//! Draws a workload's results as SVG: its speed on the left, and its CPU time on the right.
//!
//! A sweep of sizes is drawn as lines, and anything else as bars. Whiskers span the rounds.

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::measurement::{Measurement, metrics_of};
use crate::metric::{Category, Metric};
use crate::table::three_digits;
use crate::transport::Transport;
use crate::workload::size_in_words;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: u32 = 980;
const LINES_HEIGHT: u32 = 420;
const BAR_HEIGHT: u32 = 22;
const FONT: (&str, u32) = ("sans-serif", 15);
const TITLE_FONT: (&str, u32) = ("sans-serif", 20);
/// Fewer sizes than this are clearer as bars.
const SWEEP_SIZES: usize = 3;

/// Takes all the measurements of one workload.
pub fn render(results: &[Measurement]) -> Result<String> {
    let sizes = results.iter().map(|result| result.parameters.message_bytes);
    let is_sweep = sizes.unique().count() >= SWEEP_SIZES;
    let height = match is_sweep {
        true => LINES_HEIGHT,
        false => 110 + BAR_HEIGHT * (results.len() + cases(results).count()) as u32,
    };
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    page.fill(&WHITE)?;
    let title = format!("{}: {}", results[0].workload, results[0].about);
    let body = page.titled(&title, TITLE_FONT)?;
    let metrics = shown_metrics(results);
    for (area, &metric) in body.split_evenly((1, metrics.len())).iter().zip(&metrics) {
        match is_sweep {
            true => draw_lines(area, results, metric)?,
            false => draw_bars(area, results, metric)?,
        }
    }
    page.present()?;
    drop((body, page));
    Ok(svg)
}

/// The two metrics to plot: those that the workload exists for, or else its speed and CPU time.
fn shown_metrics(results: &[Measurement]) -> Vec<Metric> {
    use Metric::{AddedToFileCall, AddedToPipeCall, ResidentPerConnection};
    let all = metrics_of(results);
    let is_first = |it: &&Metric| it.info().category == Category::Rate || **it == AddedToFileCall;
    let is_second = |metric: &&Metric| matches!(metric, AddedToPipeCall | ResidentPerConnection);
    let first = all.iter().find(is_first).or(all.first());
    let second = all.iter().find(is_second).or(all.last());
    first.into_iter().chain(second).copied().dedup().collect()
}

fn axis_title(metric: Metric) -> String {
    let shown = metric.info();
    let is_rate = shown.category == Category::Rate;
    let better = if is_rate { "higher" } else { "lower" };
    format!("{}, {} ({better} is better)", shown.label, shown.unit)
}

/// The lowest round, the median and the highest, in the metric's shown unit.
fn spread(result: &Measurement, metric: Metric) -> Option<[f64; 3]> {
    let summary = result.metrics.get(&metric)?;
    Some([summary.min, summary.median, summary.max].map(|value| value / metric.info().scale))
}

/// rsocket's transports are blue and green, the kernel's grey, and the rest warm.
fn colour(transport: Transport) -> RGBColor {
    match transport {
        Transport::Tcp => RGBColor(110, 110, 110),
        Transport::Unix => RGBColor(175, 175, 175),
        Transport::ClientOnly => RGBColor(140, 150, 175),
        Transport::ServerOnly => RGBColor(160, 140, 175),
        Transport::Rsocket => RGBColor(0, 114, 178),
        Transport::Native => RGBColor(86, 180, 233),
        Transport::Direct | Transport::Verbs => RGBColor(0, 158, 115),
        Transport::InPlace => RGBColor(0, 95, 70),
        Transport::Librdmacm => RGBColor(204, 121, 167),
        Transport::Ucx => RGBColor(213, 94, 0),
        Transport::Bare => RGBColor(230, 159, 0),
    }
}

fn name(result: &Measurement) -> String {
    match result.wrong_path() {
        Some(label) => format!("{} ({label})", result.transport.name()),
        None => result.transport.name().to_owned(),
    }
}

/// Splits a workload's measurements into its cases, each of which gets a heading above its bars.
fn cases(results: &[Measurement]) -> impl Iterator<Item = &[Measurement]> {
    results.chunk_by(|a, b| a.parameters == b.parameters)
}

fn draw_bars(area: &Area<'_>, results: &[Measurement], metric: Metric) -> Result<()> {
    let rows = results.len() + cases(results).count();
    let spreads = results.iter().filter_map(|result| spread(result, metric));
    let longest = spreads.fold(f64::EPSILON, |longest, [.., high]| high.max(longest));
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(45)
        .build_cartesian_2d(0.0..longest * 1.5, -(rows as f64)..0.0)?;
    (chart.configure_mesh().disable_mesh().x_labels(6))
        .x_label_formatter(&|&value| tick_label(value))
        .label_style(FONT)
        .x_desc(axis_title(metric))
        .draw()?;
    let left = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
    let canvas = chart.plotting_area();
    let mut y = 0.5;
    for case in cases(results) {
        let mut heading = case[0].parameters.to_string();
        if heading.is_empty() && case.len() < results.len() {
            heading += "1 connection";
        }
        y -= 1.0;
        canvas.draw(&Text::new(heading, (0.0, y), &left))?;
        for result in case {
            y -= 1.0;
            let Some([low, median, high]) = spread(result, metric) else {
                continue;
            };
            let corners = [(0.0, y - 0.4), (median, y + 0.4)];
            canvas.draw(&Rectangle::new(corners, colour(result.transport).filled()))?;
            canvas.draw(&PathElement::new([(low, y), (high, y)], BLACK))?;
            let label = format!("{}  {}", name(result), three_digits(median));
            canvas.draw(&Text::new(label, (high + longest * 0.02, y), &left))?;
        }
    }
    Ok(())
}

fn draw_lines(area: &Area<'_>, results: &[Measurement], metric: Metric) -> Result<()> {
    let point = |result: &Measurement| {
        let size = result.parameters.message_bytes? as f64;
        Some((size, spread(result, metric)?))
    };
    let points: Vec<_> = results.iter().filter_map(point).collect();
    let sizes = log_range(points.iter().map(|&(size, _)| size));
    let values = log_range(points.iter().flat_map(|&(_, spread)| spread));
    // The axis has no ticks below its first power of ten.
    let values = 10f64.powf(values.start.log10().floor())..values.end;
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(45)
        .y_label_area_size(70)
        .build_cartesian_2d(sizes.log_scale().base(4.0), values.log_scale())?;
    (chart.configure_mesh().max_light_lines(0))
        .x_label_formatter(&|&size| size_in_words(size.round() as usize))
        .y_label_formatter(&|&value| tick_label(value))
        .label_style(FONT)
        .y_desc(axis_title(metric))
        .draw()?;

    // A line joins the measurements that differ only in size.
    let lines = results.iter().into_group_map_by(|result| {
        let mut parameters = result.parameters;
        parameters.message_bytes = None;
        (parameters, result.transport)
    });
    let mut drawn = Vec::new();
    for ((parameters, transport), members) in lines.into_iter().sorted_by_key(|line| line.0) {
        // Lines of one transport share its colour, and so differ in width.
        drawn.push(transport);
        let count = drawn.iter().filter(|&&other| other == transport).count();
        let style = colour(transport).stroke_width(2 * count as u32);
        let mut points: Vec<_> = members.iter().copied().filter_map(point).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let wrong = members.iter().find(|result| result.wrong_path().is_some());
        let label = format!("{} {parameters}", name(wrong.unwrap_or(&members[0])));
        let whisker = |&(size, [low, _, high]): &(f64, [f64; 3])| {
            PathElement::new([(size, low), (size, high)], style.stroke_width(1))
        };
        chart.draw_series(points.iter().map(whisker))?;
        let medians = points.iter().map(|&(size, [_, median, _])| (size, median));
        (chart.draw_series(LineSeries::new(medians, style))?)
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    // The legend goes in the corner that the lines leave empty.
    let corner = match points[..] {
        [(_, first), .., (_, last)] if first[1] < last[1] => SeriesLabelPosition::LowerRight,
        _ => SeriesLabelPosition::UpperRight,
    };
    (chart.configure_series_labels().position(corner))
        .background_style(WHITE.mix(0.8))
        .label_font(FONT)
        .draw()?;
    Ok(())
}

/// A range for a logarithmic axis that holds these values, with a margin.
fn log_range(values: impl Iterator<Item = f64> + Clone) -> std::ops::Range<f64> {
    let least = values.clone().fold(f64::MAX, f64::min);
    least.max(f64::EPSILON) / 1.3..values.fold(f64::EPSILON, f64::max) * 1.3
}

/// Formats an axis tick without floating-point noise.
fn tick_label(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measurement::tests::measurement;

    #[test]
    fn bars_name_each_side_with_its_median_and_any_wrong_path() {
        let results = [
            measurement(Transport::Tcp, &[(20e3, 10_000), (22e3, 10_000)]),
            measurement(Transport::Rsocket, &[(19e3, 10_000)]),
        ];
        let svg = render(&results).unwrap();
        for words in [
            "<svg",
            "TCP  21.0",
            "rsocket (STAYED ON TCP)  19.0",
            "lower is better",
        ] {
            assert!(svg.contains(words), "{words}: {svg}");
        }
    }

    #[test]
    fn a_sweep_has_a_line_through_every_size_for_each_transport() {
        let mut results = Vec::new();
        for size in [64, 1024, 4096, 16_384] {
            for (transport, on_tcp) in [(Transport::Tcp, 10_000), (Transport::Rsocket, 0)] {
                let mut result = measurement(transport, &[((size + on_tcp) as f64, on_tcp)]);
                result.parameters.message_bytes = Some(size as usize);
                results.push(result);
            }
        }
        let svg = render(&results).unwrap();
        let lines = svg.lines().filter(|line| line.starts_with("<polyline"));
        let through_all = lines.filter(|line| line.matches(',').count() == 4);
        assert_eq!(through_all.count(), 2, "{svg}");
        assert!(svg.contains("4 KiB"), "{svg}");
    }
}
